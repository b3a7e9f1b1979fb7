#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>

#include "protocol/time.h"

namespace verbsd::datapath {

enum class PollContext : uint8_t {
  kBusy,       // Never sleeps, and wants a core to itself.
  kInterrupt,  // Sleeps whenever it is idle.
  kAdaptive,   // Spins while that pays.
};

// Decides whether a worker that has run out of work looks again or sleeps. A spin that finds work
// saves a wake-up. One that finds none may have kept the very application it was waiting for off
// the core, so each failure makes the worker skip more spins, and successes only wear that down.
class IdlePolicy {
 public:
  static constexpr Duration kSpin = std::chrono::microseconds(20);
  static constexpr uint32_t kMaxPenalty = 512;

  explicit IdlePolicy(PollContext context) : context_(context) {}

  void OnWork() {
    if (spin_until_ != kNever && penalty_ > 0) --penalty_;
    spin_until_ = kNever;
  }

  bool ShouldSleep(Time now) {
    if (context_ != PollContext::kAdaptive) return context_ == PollContext::kInterrupt;
    if (spin_until_ == kNever) {
      if (skips_ > 0) return --skips_, true;
      spin_until_ = now + kSpin;
    }
    if (now < spin_until_) return false;
    spin_until_ = kNever;
    skips_ = penalty_ = std::min(2 * penalty_ + 4, kMaxPenalty);
    return true;
  }

 private:
  PollContext context_;
  Time spin_until_ = kNever;
  uint32_t penalty_ = 0;
  uint32_t skips_ = 0;
};

}  // namespace verbsd::datapath
