#include "datapath/os/carriers.h"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <optional>
#include <system_error>

#include "datapath/os/fiber.h"

namespace verbsd::datapath {

// Each thread shares the ownership of this, since one that has stalled may outlive the Carriers.
class Carriers::Loop : public std::enable_shared_from_this<Loop> {
 public:
  Loop(std::shared_ptr<ThreadPool> pool, std::function<void()> body, std::function<void()> on_carry)
      : pool_(std::move(pool)), fiber_(std::move(body)), on_carry_(std::move(on_carry)) {}

  [[nodiscard]] bool PostCarrier() { return Post(&Loop::Carry); }
  [[nodiscard]] bool PostStandby() { return Post(&Loop::StandBy); }
  // A fiber changes threads, so its code must not keep the address of a thread's variable.
  [[gnu::noinline]] static Loop* OfThisThread() { return carried; }

  bool Call(std::shared_ptr<BlockingCall> call) {
    call->running_.store(true, std::memory_order_relaxed);
    call_ = std::move(call);
    fiber_.Suspend();
    return !std::exchange(taken_over_, false);
  }

  void End() {
    const std::lock_guard lock(mutex_);
    ended_ = true;
    changed_.notify_all();
  }

  void AwaitEnd() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return ended_; });
  }

 private:
  // The standby stops looking after a second with no call, so that an idle daemon does not wake.
  static constexpr int kLooksBeforeSleep = std::chrono::seconds(1) / StallDetector::kPatience;
  static inline thread_local Loop* carried = nullptr;

  bool Post(void (Loop::*role)()) { return pool_->Post(std::bind_front(role, shared_from_this())); }
  void Carry();
  void StandBy();
  void WakeStandby();

  std::shared_ptr<ThreadPool> pool_;
  Fiber fiber_;
  std::function<void()> on_carry_;
  std::shared_ptr<BlockingCall> call_;
  bool taken_over_ = false;
  // This is odd during a call. The thread that makes it even again has the fiber.
  std::atomic<uint64_t> sequence_ = 0;
  std::atomic<bool> standby_asleep_ = true;

  std::mutex mutex_;
  std::condition_variable changed_;
  pthread_t carrier_{};
  std::optional<StallDetector> detector_;  // It watches the carrier.
  bool ended_ = false;
};

void Carriers::Loop::Carry() {
  {
    const std::lock_guard lock(mutex_);
    carrier_ = pthread_self();
    detector_.emplace();
  }
  on_carry_();
  carried = this;
  while (fiber_.Resume()) {
    const std::shared_ptr<BlockingCall> call = std::move(call_);
    uint64_t in_call = ++sequence_;
    if (standby_asleep_.load()) WakeStandby();
    call->Run();
    call->running_.store(false, std::memory_order_release);
    if (!sequence_.compare_exchange_strong(in_call, in_call + 1)) {
      carried = nullptr;
      return;
    }
  }
  carried = nullptr;
  End();
}

void Carriers::Loop::WakeStandby() {
  const std::lock_guard lock(mutex_);
  standby_asleep_ = false;
  changed_.notify_all();
}

void Carriers::Loop::StandBy() {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = 0, quiet_looks = 0; !ended_;) {
    changed_.wait(lock, [&] { return ended_ || !standby_asleep_; });
    uint64_t sequence = sequence_.load();
    if (sequence % 2 != 0 && detector_->HasStalled(sequence) && PostStandby()) {
      // Whoever wins, this thread's successor stands by from now on.
      if (!sequence_.compare_exchange_strong(sequence, sequence + 1)) return;
      pthread_setname_np(carrier_, "verbsd-spare");
      taken_over_ = true;
      lock.unlock();
      return Carry();
    }
    quiet_looks = std::exchange(seen, sequence) == sequence ? quiet_looks + 1 : 0;
    if (quiet_looks >= kLooksBeforeSleep && sequence % 2 == 0) {
      // Either the carrier sees the flag, or this sees the carrier's next call.
      standby_asleep_ = true;
      if (sequence_.load() != sequence) standby_asleep_ = false;
    }
    changed_.wait_for(lock, StallDetector::kPatience);
  }
}

Carriers::Carriers(std::function<void()> prepare, Duration patience)
    : pool_(std::make_shared<ThreadPool>(std::move(prepare))), patience_(patience) {}

void Carriers::Start(std::function<void()> loop, std::function<void()> on_carry) {
  auto started = std::make_shared<Loop>(pool_, std::move(loop), std::move(on_carry));
  if (!started->PostStandby() || !started->PostCarrier()) {
    started->End();
    throw std::system_error(EAGAIN, std::generic_category(), "starting a worker's threads");
  }
  loop_ = std::move(started);
}

void Carriers::Join() { std::exchange(loop_, nullptr)->AwaitEnd(); }

// The processor mispredicts each return that follows a system call, so the path is kept shallow.
[[gnu::flatten]] bool Carriers::Call(std::shared_ptr<BlockingCall> call) {
  Loop* loop = Loop::OfThisThread();
  return loop != nullptr ? loop->Call(std::move(call)) : pool_->Call(call, patience_);
}

}  // namespace verbsd::datapath
