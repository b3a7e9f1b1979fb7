#include "datapath/queues/scheduler.h"

#include <sched.h>

#include "protocol/assert.h"

namespace verbsd::datapath {
namespace {

// A QP may send this many packets before the next has its turn.
constexpr uint32_t kQuantum = kBurst;
// A context's turn is as many packets, or this long. A QP that has little to send still costs
// system calls, so a count of packets alone would give a context with many of them a longer turn.
constexpr Duration kTimeSlice = std::chrono::microseconds(50);
// Catching up keeps all other clients waiting, so it sends no more than an idle worker could have
// in the time of a command or two.
constexpr int kMaxCatchUpTurns = 8;
constexpr uint32_t kMaxCatchUpPackets = 1024;

}  // namespace

void Scheduler::OnContextDestroyed(Context& context) {
  VERBSD_ASSERT(context_count_ != 0);
  --context_count_;
  if (context.ListHook<Context>::is_linked()) --polled_count_;
}

Qp* Scheduler::FindQp(wire::QpNumber number) const {
  const auto found = qps_.find(number);
  return found != qps_.end() ? found->second : nullptr;
}

void Scheduler::StartPolling(Context& context) {
  if (context.ListHook<Context>::is_linked()) return;
  context.worker_state() = abi::kPolling;
  polled_.push_back(context);
  ++polled_count_;
  VERBSD_ASSERT(polled_count_ <= context_count_);
}

bool Scheduler::PollDoorbells() {
  bool rung = false;
  for (Context& context : polled_) rung |= context.PollDoorbells();
  return rung;
}

// It polls once more after it has told the shims. Either that finds a request which was posted
// meanwhile, or the shim that posted it sees that it must write the eventfd.
bool Scheduler::StopPolling() {
  for (Context& context : polled_) context.worker_state() = abi::kAsleep;
  const bool rung = PollDoorbells();
  polled_.clear();
  polled_count_ = 0;
  return rung;
}

void Scheduler::EndNap() {
  for (Context& context : polled_) context.worker_state() = abi::kPolling;
}

// The worker may have woken on another core than the one where it fell asleep.
void Scheduler::OnDoorbellInterrupt(Context& context) {
  shared_core_.SetCpu(sched_getcpu());
  StartPolling(context);
  if (context.PollDoorbells()) shared_core_.OnWokenByPost(context);
}

void Scheduler::RunQps(Time now) {
  runnable_.splice(runnable_.end(), served_);
  for (size_t spent = 0; spent < kBurst && !runnable_.empty();) {
    Context& context = runnable_.front();
    spent += RunTurn(context, now);
    runnable_.pop_front();
    if (!context.runnable_qps().empty()) served_.push_back(context);
  }
}

// Returns how much of the burst the turn used. The clock is read only if there is another context
// to share with, and another QP to run.
uint32_t Scheduler::RunTurn(Context& context, Time now) {
  List<Qp, Runnable>& qps = context.runnable_qps();
  const bool is_timed = context_count_ > 1 && !qps.empty() && &qps.front() != &qps.back();
  const Time end = is_timed ? Now() + kTimeSlice : kNever;
  uint32_t spent = 0;
  while (spent < kQuantum && !qps.empty()) {
    Qp& qp = qps.front();
    qps.pop_front();
    const uint32_t used = qp.Run(now, kQuantum);
    if (used >= kQuantum) Schedule(qp);
    spent += std::max(used, 1U);
    if (is_timed && !qps.empty() && Now() >= end) return std::max(spent, kQuantum);
  }
  return spent;
}

void Scheduler::CatchUp(Qp& qp) {
  TryToCatchUp(qp);
  qp.context().RefuseIfStalled(qp.awaits_peer());
}

void Scheduler::TryToCatchUp(Qp& qp) {
  qp.context().PollDoorbells();
  if (qp.ListHook<Active>::is_linked()) RunOutOfTurn(qp);
}

void Scheduler::CatchUp(Context& context, std::optional<verbs::MemoryKey> key) {
  context.PollDoorbells();
  // The list is copied, since running a QP can change it.
  std::vector<Qp*> behind;
  for (Qp& qp : context.active_qps()) {
    if (!key || qp.HasRequestUsing(*key)) behind.push_back(&qp);
  }
  uint32_t sent = 0;
  for (size_t i = 0; i < behind.size() && sent < kMaxCatchUpPackets; ++i) {
    sent += RunOutOfTurn(*behind[i]);
  }
  context.RefuseIfStalled(std::ranges::any_of(behind, &Qp::awaits_peer));
}

// Returns how many packets the QP sent.
uint32_t Scheduler::RunOutOfTurn(Qp& qp) {
  uint32_t sent = 0;
  for (int turn = 0; turn < kMaxCatchUpTurns; ++turn) {
    qp.ListHook<Runnable>::unlink();
    const uint32_t used = qp.Run(qp.context().loop().now(), kQuantum, /*urgent=*/true);
    sent += used;
    if (used >= kQuantum) Schedule(qp);
    if (!qp.ListHook<Runnable>::is_linked()) break;
  }
  return sent;
}

void Scheduler::NotifyCqs(Time now) {
  while (!cqs_to_notify_.empty()) {
    Cq& cq = cqs_to_notify_.front();
    cqs_to_notify_.pop_front();
    cq.Notify(now);
  }
}

}  // namespace verbsd::datapath
