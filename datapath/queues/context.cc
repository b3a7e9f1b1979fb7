#include "datapath/queues/context.h"

#include <rdma/ib_user_verbs.h>

#include "datapath/queues/scheduler.h"

namespace verbsd::datapath {
namespace {

static_assert(abi::Doorbells::kQps == verbs::kMaxQps);

// Clears a word and visits the bits that were set.
void TakeBits(std::atomic<uint64_t>& word, size_t first, auto visit) {
  for (uint64_t bits = word.exchange(0); bits != 0; bits &= bits - 1) {
    visit(first + static_cast<size_t>(std::countr_zero(bits)));
  }
}

}  // namespace

Context::Context(const Services& services, const WorkerDevice& device, Arena& arena,
                 UniqueFd memory, Client client)
    : services_(services),
      device_(device),
      arena_(arena),
      client_(std::move(client)),
      area_block_(arena, sizeof(abi::ContextArea)),
      memory_(std::move(memory), client_.uid, area_.payloads, services.staging, services.loop,
              device.counters.device, std::bind_front(&Context::OnStallEnd, this)),
      async_events_(sizeof(ib_uverbs_async_event_desc), services.loop.timers(),
                    services.staging.carriers),
      // The watch is edge-triggered, so the eventfd never has to be read.
      doorbell_watch_(services.loop, doorbell_fd_.get(), EPOLLIN | EPOLLET,
                      [this] { scheduler().OnDoorbellInterrupt(*this); }) {
  doorbells_.program_cpu = -1;
  scheduler().OnContextCreated();
}

Context::~Context() {
  Close();
  scheduler().OnContextDestroyed(*this);
}

void Context::ReportMisuse(abi::Finding finding, const std::string& text) const {
  if (!client_.witness) return;
  const std::string line = absl::StrCat(incidents().device(), ": ", client_.name, ": ", text);
  if (!client_.witness->OnFinding(finding, line)) return;
  if (finding != abi::Finding::kNote) Count(DeviceCounter::kCheckFindings);
}

void Context::RaiseAsyncEvent(EventSource& source, ibv_event_type event) {
  const ib_uverbs_async_event_desc record{.element = source.user_handle, .event_type = event};
  if (async_events_.Post(AsBytes(record))) {
    ++source.events;
  } else {
    Count(DeviceCounter::kLostEvents);
  }
}

uint32_t Context::RetireEvents(const EventSource& source) {
  return source.events == 0 ? 0 : source.events - async_events_.Withdraw(source.user_handle);
}

void Context::SetQp(uint32_t handle, Qp* qp) {
  if (handle >= qps_.size()) qps_.resize(handle + 1);
  if (qps_[handle] != nullptr) keys_.ForgetQp(qps_[handle]->spec().number);
  qps_[handle] = qp;
}

bool Context::IsBehind() {
  while (!awaited_cqs_.empty() && !awaited_cqs_.front().HasAwaitedCompletions()) {
    awaited_cqs_.pop_front();
  }
  return !awaited_cqs_.empty();
}

// The peer may be another client, which must not hold this one's command up for ever.
void Context::RefuseIfStalled(bool awaits_peer) {
  constexpr Duration kLongestWait = std::chrono::seconds(1);
  RefuseIfStalled();
  const Time now = Now();
  command_waits_until_ = std::min(command_waits_until_, now + kLongestWait);
  if (awaits_peer && now < command_waits_until_) {
    Refuse(abi::kAskAgain, "the peer's memory is stalled");
  }
  command_waits_until_ = kNever;
}

// A QP that resumes may stall the context again.
void Context::OnStallEnd(StallEnd end) {
  const bool lost_writes = end == StallEnd::kLostWrites;
  waiting_peers_.clear_and_dispose([&](Qp* qp) { qp->OnPeerResumed(end); });
  if (lost_writes) {
    for (Qp& qp : held_qps_) qp.OnWritesLost();
    (void)memory_.Flush();
  }
  held_cqs_.clear_and_dispose([&](Cq* cq) { cq->ShowHeld(lost_writes); });
  while (!held_qps_.empty() && !is_stalled()) {
    Qp& qp = held_qps_.front();
    held_qps_.pop_front();
    qp.Resume(end);
  }
}

void Context::Close() {
  if (std::exchange(closed_, true)) return;
  memory_.gate().Close();
  waiting_peers_.clear_and_dispose([](Qp* qp) { qp->OnPeerClosed(); });
}

void Context::OnPosted(uint32_t count) {
  last_post_ = loop().now();
  scheduler().shared_core().OnPosted(*this, count);
}

// A program that polls memory makes no call to show it. One that has just posted is taken to.
void Context::ReportRemoteWrites() {
  constexpr Duration kRecent = std::chrono::milliseconds(1);
  if (memory_.TakeMessageWritten() && loop().now() < last_post_ + kRecent) {
    scheduler().shared_core().OnWritten(*this);
  }
}

bool Context::PollDoorbells() {
  bool any = false;
  for (size_t i = 0; i < doorbells_.summary.size(); ++i) {
    if (doorbells_.summary[i].load() == 0) continue;
    TakeBits(doorbells_.summary[i], i * 64, [&](size_t word) {
      TakeBits(doorbells_.rung[word], word * 64, [&](size_t handle) {
        if (handle >= qps_.size() || qps_[handle] == nullptr) return;
        qps_[handle]->Wake();
        any = true;
      });
    });
  }
  return any;
}

}  // namespace verbsd::datapath
