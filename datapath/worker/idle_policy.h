#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::datapath {

// Each failure of a gamble skips it for longer, and successes only wear that down.
class Backoff {
 public:
  bool Allows() { return skips_ == 0 || (--skips_, false); }
  void OnSuccess() { penalty_ -= std::min(penalty_, 1U); }
  void OnFailure() { skips_ = penalty_ = std::min(2 * penalty_ + 4, kMaxPenalty); }

 private:
  static constexpr uint32_t kMaxPenalty = 512;

  uint32_t penalty_ = 0;
  uint32_t skips_ = 0;
};

// A spin that finds work saves a wake-up. One that finds none may have kept the very application it
// was waiting for off the core.
class Spin {
 public:
  explicit Spin(Duration length) : length_(length) {}

  bool is_under_way() const { return until_ != kNever; }

  void OnWork() {
    if (std::exchange(until_, kNever) != kNever) backoff_.OnSuccess();
  }

  bool GoesOn(Time now) {
    if (!is_under_way() && !backoff_.Allows()) return false;
    if (!is_under_way()) until_ = now + length_;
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

// Decides what a worker does when it has run out of work. An application on the same core is
// preempted by its own doorbell, so after taking a request the worker must guess what that would do
// next. If it would post more, the worker naps with the doorbell off, and the next burst has many.
// If it would only wait for the answer, the worker may as well wait on the core itself.
class IdlePolicy {
 public:
  enum class Step : uint8_t { kSpin, kNap, kSleep };

  struct Options {
    bool may_sleep = true;
    bool may_spin = true;
  };

  explicit IdlePolicy(const Options& options) : options_(options) {}

  void OnDoorbell(bool from_this_core) { shares_core_ = from_this_core; }

  // After a round of QPs: how many requests they took, and how many that made in progress.
  void OnRequests(uint32_t fresh, uint32_t outstanding) {
    outstanding_ = outstanding;
    just_posted_ |= fresh != 0;
    if (outstanding > 1) Learn(true);
    if (fresh == 0 || !std::exchange(nap_on_trial_, false)) return;
    if (outstanding > 1) return naps_.OnSuccess();
    naps_.OnFailure();
    pipelining_ = false;
  }

  void OnWork() {
    if (for_answer_.is_under_way()) ++answers_spun_for_;
    for_answer_.OnWork();
    for_anything_.OnWork();
  }

  Step OnIdle(Time now) {
    if (!options_.may_sleep) return Step::kSpin;
    if (shares_core_ && pipelining_ && just_posted_) return Step::kNap;
    if (!options_.may_spin) return Step::kSleep;
    const bool waits =
        shares_core_ ? outstanding_ == 1 && answers_spun_for_ < trust_ : outstanding_ != 0;
    return (waits ? for_answer_ : for_anything_).GoesOn(now) ? Step::kSpin : Step::kSleep;
  }

  // Only a nap or a sleep shows what the application does when it has the core.
  void OnWaking(Step from, bool posted) {
    nap_on_trial_ = from == Step::kNap && posted;
    if (!std::exchange(just_posted_, false) || outstanding_ != 1 || nap_on_trial_) return;
    if (!posted || naps_.Allows()) Learn(posted);
  }

 private:
  static constexpr uint32_t kMaxTrust = 128;

  void Learn(bool pipelining) {
    pipelining_ = pipelining;
    trust_ = pipelining ? 0 : std::min(trust_ + trust_ / 2 + 1, kMaxTrust);
    answers_spun_for_ = 0;
  }

  Options options_;
  Spin for_anything_{std::chrono::microseconds(20)};
  Spin for_answer_{std::chrono::microseconds(150)};
  bool shares_core_ = false;
  uint32_t outstanding_ = 0;
  bool just_posted_ = false;
  bool pipelining_ = false;
  bool nap_on_trial_ = false;  // It has failed if it gathered only one request.
  Backoff naps_;
  uint32_t trust_ = 0;  // How many answers to spin for before checking the guess again.
  uint32_t answers_spun_for_ = 0;
};

}  // namespace verbsd::datapath
