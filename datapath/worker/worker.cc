#include "datapath/worker/worker.h"

#include <pthread.h>
#include <rte_lcore.h>
#include <rte_mempool.h>
#include <sched.h>

#include <absl/strings/str_cat.h>

#include "datapath/os/scheduling.h"
#include "datapath/worker/pause.h"

namespace verbsd::datapath {

using namespace std::chrono_literals;

namespace {

void ScheduleAsWorker(const Worker::Options& options) {
  if (options.cpu) PinToCpu(*options.cpu);
  // A worker that never sleeps has no wake-up to speed up, and would starve its core's other users.
  if (options.idle.may_sleep) PreemptApplications(-20);
  SharpenTimeouts();
}

}  // namespace

WorkerParts::WorkerParts(rte_mempool* pool, std::deque<Inbox>& inboxes, size_t index,
                         std::function<void()> prepare_thread)
    : carriers(std::move(prepare_thread)),
      mailbox(inboxes, index, pool),
      interfaces(loop, pool, pool->size / inboxes.size()) {}

bool WorkerParts::ReceivePackets(bool poll_all_links) {
  bool received = mailbox.Receive();
  received |= interfaces.Receive(poll_all_links);
  roce.EndReceiveBatch();
  return received;
}

// Packets leave before events do, since an event may hand the core to the application.
void WorkerParts::FinishBurst(bool more) {
  interfaces.Flush(more);
  mailbox.Flush();
  scheduler.NotifyCqs(loop.now());
}

void WorkerParts::DrainQueues() {
  // This is more than any ring holds, so only packets that keep coming are left.
  constexpr int kMaxBursts = 64;
  bool received = true;
  for (int burst = 0; received && burst < kMaxBursts; ++burst) {
    received = ReceivePackets(/*poll_all_links=*/true);
    FinishBurst();
  }
}

Worker::Worker(rte_mempool* pool, std::deque<Inbox>& inboxes, size_t index, const Options& options)
    : options_(options),
      parts_(pool, inboxes, index, [options] { ScheduleAsWorker(options); }),
      inbox_(inboxes[index]) {}

void Worker::Start() {
  parts_.carriers.Start([this] { Run(); }, [this] { OnNewThread(); });
}

void Worker::Stop() {
  if (!parts_.carriers.is_started()) return;
  {
    const Pause pause(*this);
    stopping_ = true;
  }
  parts_.carriers.Join();
}

// An lcore gives the worker a mempool cache of its own, and goes with it from thread to thread.
void Worker::OnNewThread() {
  pthread_setname_np(pthread_self(), absl::StrCat("verbsd-w", index()).c_str());
  if (!lcore_) {
    rte_thread_register();
    lcore_ = rte_lcore_id();
  }
  RTE_PER_LCORE(_lcore_id) = *lcore_;
}

void Worker::Run() {
  if (options_.idle.may_sleep) PreemptOtherSessions(-20);
  for (Lock lock(running_); !stopping_;) {
    RunBurst() ? AfterWork(lock) : Idle(lock);
    if (pause_wanted_.load(std::memory_order_relaxed)) {
      const uint32_t ended = pauses_ended_.load();
      lock.unlock();
      pauses_ended_.wait(ended);
      lock.lock();
    }
  }
  rte_thread_unregister();
}

// Packets come before timers, so that a worker which was off its core does not time out on ACKs
// that are waiting in its ring.
bool Worker::RunBurst() {
  parts_.loop.UpdateClock();
  const Time now = parts_.loop.now();
  SharedCore& core = parts_.scheduler.shared_core();
  core.SetCpu(sched_getcpu());
  bool worked = parts_.ReceivePackets(std::exchange(poll_all_links_, false));
  parts_.scheduler.PollDoorbells();
  parts_.loop.timers().Advance(now);
  worked |= parts_.scheduler.has_runnable_qps();
  parts_.scheduler.RunQps(now);
  parts_.FinishBurst(/*more=*/parts_.scheduler.has_runnable_qps());
  load_.OnTurn(now, worked);
  idle_.OnBurst(now, worked, core.TakeNews());
  return worked;
}

// A worker with nothing left to send is about to sleep or spin, and either shows what has arrived.
// It makes no system call for that first, unless new work has kept it from both for a long time.
void Worker::AfterWork(Lock& lock) {
  const Time now = parts_.loop.now();
  if (idle_.MustGiveWay(now)) {
    if (Context* claimant = parts_.scheduler.shared_core().FindClaimant()) Nap(lock, *claimant);
    idle_.OnServed();
  }
  // Nothing that has been sent since a nap can have been answered by the end of its first burst.
  const bool is_first = std::exchange(napped_, false);
  const Duration interval = parts_.scheduler.has_runnable_qps() && !is_first ? 20us : 100us;
  if (parts_.loop.now() - looked_ > interval) LookForArrivals();
}

// The event loop shows the streams, the links, and the doorbells that the worker is not polling.
// Where only the links matter, asking them at once saves a system call when they have packets.
void Worker::LookForArrivals() {
  constexpr Duration kDoorbellInterval = 50us;
  const Time now = looked_ = parts_.loop.now();
  poll_all_links_ = parts_.sockets.empty() &&
                    (parts_.scheduler.is_polling_all() || now - events_polled_ < kDoorbellInterval);
  if (!poll_all_links_) PollEvents(now);
}

void Worker::Idle(Lock& lock) {
  Context* claimant = parts_.scheduler.shared_core().FindClaimant();
  if (claimant == nullptr) idle_.OnServed();
  switch (idle_.OnIdle(parts_.loop.now(), claimant != nullptr)) {
    case IdlePolicy::Step::kSleep:
      return Sleep(lock, claimant);
    case IdlePolicy::Step::kNap:
      napped_ = true;
      return Nap(lock, *claimant);
    case IdlePolicy::Step::kSpin:
      parts_.interfaces.TryFinishTransmit();
      LookForArrivals();
  }
}

// A program that blocks or computes never says that it is waiting, so a long sleep ends its claim.
void Worker::Sleep(Lock& lock, Context* claimant) {
  constexpr Duration kLongSleep = std::chrono::microseconds(200);
  const Time start = parts_.loop.now();
  const bool rung = parts_.scheduler.StopPolling();
  if (!rung && inbox_.AnnounceSleep()) {
    uint32_t asleep = abi::kAsleep;
    if (claimant != nullptr && options_.idle.may_spin) {
      claimant->worker_state().compare_exchange_strong(asleep, abi::kDozing);
    }
    asleep_until_ = std::min(parts_.loop.timers().NextExpiry(), parts_.interfaces.PrepareToSleep());
    load_.OnSleep();
    PollEvents(asleep_until_, &lock);
  }
  asleep_until_ = {};
  inbox_.EndSleep();
  if (parts_.loop.now() - start > kLongSleep) parts_.scheduler.shared_core().ForgetClaimants();
}

// The context may be destroyed during the nap. The word is then unmapped or another's, and the wait
// ends by itself all the same.
void Worker::Nap(Lock& lock, Context& claimant) {
  constexpr Duration kNap = std::chrono::microseconds(50);
  parts_.FinishBurst();
  parts_.scheduler.StartPolling(claimant);
  std::atomic<uint32_t>& state = claimant.worker_state();
  state = abi::kNapping;
  lock.unlock();
  if (WaitWhile(state, abi::kNapping, kNap)) idle_.OnHandedBack();
  lock.lock();
  parts_.scheduler.EndNap();
  idle_.OnServed();
}

void Worker::PollEvents(Time until, Lock* lock) {
  std::array<epoll_event, 64> room;
  parts_.loop.Poll(until, room, lock);
  looked_ = events_polled_ = parts_.loop.now();
}

void Worker::BeginPause() {
  if (++pause_depth_ > 1) return;
  pause_wanted_.store(true);
  running_.lock();
  parts_.loop.UpdateClock();
}

void Worker::EndPause() {
  if (--pause_depth_ > 0) return;
  parts_.FinishBurst();
  // A shim that has been told that the worker is polling will not wake it.
  const bool left_work = parts_.scheduler.has_runnable_qps() || parts_.scheduler.is_polling_any() ||
                         stopping_ || !parts_.interfaces.TryFinishTransmit() ||
                         parts_.loop.timers().NextExpiry() < asleep_until_;
  pause_wanted_.store(false);
  pauses_ended_.fetch_add(1);
  running_.unlock();
  pauses_ended_.notify_one();
  if (left_work) Wake();
}

Workers::Workers(rte_mempool* pool, const std::vector<Worker::Options>& options) {
  for (size_t i = 0; i < options.size(); ++i) inboxes_.emplace_back(i);
  for (size_t i = 0; i < options.size(); ++i) workers_.emplace_back(pool, inboxes_, i, options[i]);
}

}  // namespace verbsd::datapath
