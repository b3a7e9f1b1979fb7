#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::datapath {

enum class PollContext : uint8_t {
  kBusy,       // Never sleeps, and wants a core to itself.
  kInterrupt,  // Sleeps whenever it is idle.
  kAdaptive,   // Spins while that pays.
};

// A spin that finds work saves a wake-up. One that finds none may have kept the very application it
// was waiting for off the core, so each failure skips more spins, and successes only wear that down.
class Spin {
 public:
  explicit Spin(Duration length) : length_(length) {}

  bool is_under_way() const { return until_ != kNever; }

  void OnWork() {
    if (is_under_way() && penalty_ > 0) --penalty_;
    until_ = kNever;
  }

  bool GoesOn(Time now) {
    if (!is_under_way()) {
      if (skips_ > 0) return --skips_, false;
      until_ = now + length_;
    }
    if (now < until_) return true;
    until_ = kNever;
    skips_ = penalty_ = std::min(2 * penalty_ + 4, kMaxPenalty);
    return false;
  }

 private:
  static constexpr uint32_t kMaxPenalty = 512;

  Duration length_;
  Time until_ = kNever;
  uint32_t penalty_ = 0;
  uint32_t skips_ = 0;
};

// Decides what a worker does when it has run out of work. An application on the same core is
// preempted by its own doorbell, so after sending a request the worker must guess what that would
// do next. If it would post more, the worker naps with the doorbell off, and the next burst has
// many. If it would only wait for the answer, the worker may as well wait on the core itself.
class IdlePolicy {
 public:
  enum class Step : uint8_t { kLook, kNap, kSleep };

  explicit IdlePolicy(PollContext context) : context_(context) {}

  // After a round of QPs: how many requests they took, and how many those were with the ones that
  // they already had in progress.
  void OnRequests(uint32_t fresh, uint32_t outstanding) {
    outstanding_ = outstanding;
    just_posted_ |= fresh != 0;
    if (outstanding > 1) Learn(true);
  }

  void OnWork() {
    if (for_answer_.is_under_way()) ++answers_spun_for_;
    for_answer_.OnWork();
    for_anything_.OnWork();
  }

  Step OnIdle(Time now) {
    if (context_ == PollContext::kBusy) return Step::kLook;
    if (pipelining_ && just_posted_) return Step::kNap;
    if (context_ == PollContext::kInterrupt) return Step::kSleep;
    const bool waits = outstanding_ == 1 && answers_spun_for_ < trust_;
    return (waits ? for_answer_ : for_anything_).GoesOn(now) ? Step::kLook : Step::kSleep;
  }

  // Ends a nap or a sleep. Only these show what the application does when it has the core.
  void OnWaking(bool posted) {
    if (std::exchange(just_posted_, false) && outstanding_ == 1) Learn(posted);
  }

 private:
  static constexpr uint32_t kMaxTrust = 128;

  void Learn(bool pipelining) {
    pipelining_ = pipelining;
    trust_ = pipelining ? 0 : std::min(trust_ + trust_ / 2 + 1, kMaxTrust);
    answers_spun_for_ = 0;
  }

  PollContext context_;
  Spin for_anything_{std::chrono::microseconds(20)};
  Spin for_answer_{std::chrono::microseconds(150)};
  uint32_t outstanding_ = 0;
  bool just_posted_ = false;
  bool pipelining_ = false;
  uint32_t trust_ = 0;  // How many answers to spin for before checking the guess again.
  uint32_t answers_spun_for_ = 0;
};

}  // namespace verbsd::datapath
