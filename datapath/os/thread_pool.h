#pragma once

#include <sys/types.h>

#include <atomic>
#include <ctime>
#include <functional>
#include <memory>
#include <optional>

#include "protocol/time.h"

namespace verbsd::datapath {

// System calls that a client can keep waiting in the kernel. The caller may leave them behind, so
// the object must own all that Run touches.
class BlockingCall {
 public:
  virtual ~BlockingCall() = default;

  bool is_running() const { return running_.load(std::memory_order_acquire); }

 private:
  friend class Carriers;
  friend class ThreadPool;

  virtual void Run() = 0;

  std::atomic<bool> running_ = false;
};

// A BlockingCall that runs a function.
template <typename Function>
std::shared_ptr<BlockingCall> MakeBlockingCall(Function function) {
  struct Call final : BlockingCall {
    explicit Call(Function&& given) : function(std::move(given)) {}
    void Run() override { function(); }
    Function function;
  };
  return std::make_shared<Call>(std::move(function));
}

// Tells a thread that the kernel keeps in a call from one that is only waiting for a core.
class StallDetector {
 public:
  // A call that takes longer than this has stalled.
  static constexpr Duration kPatience = std::chrono::milliseconds(2);

  // Watches the calling thread.
  StallDetector();

  // Call this at intervals of kPatience, with a number that identifies the thread's current call.
  bool HasStalled(uint64_t call);

 private:
  pid_t thread_;
  clockid_t cpu_clock_{};
  uint64_t call_ = 0;
  std::optional<Duration> cpu_time_;  // What the thread had used when `call_` was seen again.
};

// Threads for tasks that may never end. The pool grows whenever none is free, and its destructor
// waits for none.
class ThreadPool {
 public:
  // Each new thread calls `prepare` first.
  explicit ThreadPool(std::function<void()> prepare = [] {});
  ThreadPool(ThreadPool&&) = delete;
  ~ThreadPool();

  // Returns false if no thread is free, and the system refuses another.
  [[nodiscard]] bool Post(std::function<void()> task);
  // Has a thread make the call, and waits for it unless it stalls. Returns whether it has ended.
  bool Call(const std::shared_ptr<BlockingCall>& call,
            Duration patience = StallDetector::kPatience);

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace verbsd::datapath
