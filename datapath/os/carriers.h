#pragma once

#include <functional>
#include <memory>

#include "datapath/os/thread_pool.h"

namespace verbsd::datapath {

// The threads that run one loop, so that no BlockingCall can stop it.
//
// The loop is a fiber. The thread that carries it makes each call itself, on its own stack, so a
// call costs no wake-up. A standby thread looks on. If a call stalls, the standby resumes the fiber
// and becomes the carrier, and the old one is a spare once the kernel lets it go.
class Carriers {
 public:
  // Each thread calls `prepare` when it starts. `patience` is for callers other than the loop.
  explicit Carriers(
      std::function<void()> prepare = [] {}, Duration patience = StallDetector::kPatience);
  Carriers(Carriers&&) = delete;

  // A thread calls `on_carry` when it takes the loop up.
  void Start(std::function<void()> loop, std::function<void()> on_carry);
  bool is_started() const { return loop_ != nullptr; }
  // Waits for the loop to return, but not for calls that have stalled.
  void Join();

  // Makes the call, and returns false if it has stalled. The loop is then on another thread. Any
  // other caller waits while a spare thread makes the call.
  bool Call(std::shared_ptr<BlockingCall> call);

 private:
  class Loop;

  std::shared_ptr<ThreadPool> pool_;
  Duration patience_;
  std::shared_ptr<Loop> loop_;
};

}  // namespace verbsd::datapath
