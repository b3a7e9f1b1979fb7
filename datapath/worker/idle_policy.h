#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::datapath {

// Exponential backoff: a failure about doubles the attempts to skip, and a success takes one off.
class Backoff {
 public:
  bool ShouldAttempt() {
    if (skips_ == 0) return true;
    --skips_;
    return false;
  }
  void OnSuccess() { penalty_ -= std::min(penalty_, 1U); }
  void OnFailure() { skips_ = penalty_ = std::min(2 * penalty_ + 4, kMaxPenalty); }

 private:
  static constexpr uint32_t kMaxPenalty = 512;

  uint32_t penalty_ = 0;
  uint32_t skips_ = 0;
};

// A bounded busy-wait. One that finds work saves a wake-up. One that finds none may have kept the
// application that it was waiting for off the core, so failures cause later ones to be skipped.
class BusyWait {
 public:
  explicit BusyWait(Duration length) : length_(length) {}

  bool is_spinning() const { return until_ != kNever; }

  void OnWork() {
    if (std::exchange(until_, kNever) != kNever) backoff_.OnSuccess();
  }

  bool ShouldSpin(Time now) {
    if (!is_spinning()) {
      if (!backoff_.ShouldAttempt()) return false;
      until_ = now + length_;
    }
    if (now < until_) return true;
    until_ = kNever;
    backoff_.OnFailure();
    return false;
  }

 private:
  Duration length_;
  Time until_ = kNever;
  Backoff backoff_;
};

// Decides whether an idle worker spins, naps or sleeps. An application on the same core is
// preempted by its own doorbell, so the worker must predict what it would do next. If it is
// pipelining, the worker naps with the doorbell off, and the next burst has many work requests
// (WRs). If it only waits for the completion, the worker may as well spin on the core itself.
class IdlePolicy {
 public:
  enum class Step : uint8_t { kSpin, kNap, kSleep };

  struct Options {
    bool may_sleep = true;
    bool may_spin = true;
  };

  explicit IdlePolicy(const Options& options) : options_(options) {}

  void OnDoorbell(bool from_this_core) { shares_core_ = from_this_core; }

  // Takes the result of Scheduler::RunQps: the WRs that it fetched, and those now in progress.
  void OnRequests(uint32_t fetched, uint32_t outstanding) {
    outstanding_ = outstanding;
    just_posted_ |= fetched != 0;
    if (outstanding > 1) SetPipelining(true);
    if (fetched == 0 || !std::exchange(evaluating_nap_, false)) return;
    if (outstanding > 1) return nap_backoff_.OnSuccess();
    nap_backoff_.OnFailure();
    pipelining_ = false;
  }

  void OnWork() {
    if (completion_wait_.is_spinning()) ++completion_spins_;
    completion_wait_.OnWork();
    idle_wait_.OnWork();
  }

  Step OnIdle(Time now) {
    if (!options_.may_sleep) return Step::kSpin;
    if (shares_core_ && pipelining_ && just_posted_) return Step::kNap;
    if (!options_.may_spin) return Step::kSleep;
    const bool awaits_completion =
        shares_core_ ? outstanding_ == 1 && completion_spins_ < spin_limit_ : outstanding_ != 0;
    return (awaits_completion ? completion_wait_ : idle_wait_).ShouldSpin(now) ? Step::kSpin
                                                                               : Step::kSleep;
  }

  // Only a nap or a sleep shows what the application does when it has the core.
  void OnWaking(Step from, bool posted) {
    evaluating_nap_ = from == Step::kNap && posted;
    if (!std::exchange(just_posted_, false) || outstanding_ != 1 || evaluating_nap_) return;
    if (!posted || nap_backoff_.ShouldAttempt()) SetPipelining(posted);
  }

 private:
  static constexpr uint32_t kMaxSpinLimit = 128;

  void SetPipelining(bool pipelining) {
    pipelining_ = pipelining;
    spin_limit_ = pipelining ? 0 : std::min(spin_limit_ + spin_limit_ / 2 + 1, kMaxSpinLimit);
    completion_spins_ = 0;
  }

  Options options_;
  BusyWait idle_wait_{std::chrono::microseconds(20)};
  BusyWait completion_wait_{std::chrono::microseconds(150)};
  bool shares_core_ = false;
  uint32_t outstanding_ = 0;
  bool just_posted_ = false;
  bool pipelining_ = false;
  bool evaluating_nap_ = false;  // The last nap failed if it gathered only one WR.
  Backoff nap_backoff_;
  uint32_t spin_limit_ = 0;  // Completions to spin for before checking for pipelining again.
  uint32_t completion_spins_ = 0;
};

}  // namespace verbsd::datapath
