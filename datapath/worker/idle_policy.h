#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "datapath/queues/shared_core.h"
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

  void OnWork() {
    if (std::exchange(until_, kNever) != kNever) backoff_.OnSuccess();
  }

  bool ShouldSpin(Time now) {
    if (until_ == kNever) {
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

// Decides whether an idle worker spins, naps or sleeps. Waking a worker from another core costs
// many times more than a switch within one, so it spins while no program on its core has a reason
// to run. Otherwise it gives up the core, and the program hands it back when it starts to wait.
class IdlePolicy {
 public:
  // In a nap, neither posts nor packets wake the worker, so the program can post a whole batch.
  enum class Step : uint8_t { kSpin, kNap, kSleep };

  struct Options {
    bool may_sleep = true;
    bool may_spin = true;
  };

  explicit IdlePolicy(const Options& options) : options_(options) {}

  void OnBurst(Time now, bool worked, const SharedCore::News& news);
  // `claimed` says that a program on this core has a reason to run.
  Step OnIdle(Time now, bool claimed);
  // Returns whether a busy worker must nap, so that the program can take what has piled up.
  bool MustGiveWay(Time now) const;
  // No program has a reason to run any more, or the one that had has had the core.
  void OnServed() { unserved_ = 0; }
  // The program has ended a nap, because it has nothing more to post.
  void OnHandedBack() { has_more_ = false; }

 private:
  static constexpr Duration kSpin = std::chrono::microseconds(200);

  void OnNapEnded(uint32_t posted);
  void OnPreempted(Time now, bool behind);
  void OnAnswer();

  Options options_;
  BusyWait busy_wait_{kSpin};

  uint32_t unserved_ = 0;  // Completions and arrivals since OnServed.
  Time unserved_since_{};

  bool pipelining_ = false;  // The program posts several WRs before it waits.
  bool has_more_ = false;    // It has not handed the core back since it last had a reason to run.
  bool napped_ = false;
  Backoff nap_backoff_;

  // A program that has posted one WR may need nothing but the answer. The worker then stays on the
  // core for it, and only now and then leaves, to see whether the program would have posted more.
  bool awaits_answer_ = false;
  Time stay_until_ = kNever;
  uint32_t stays_left_ = 0;
  uint32_t stays_earned_ = 0;
};

}  // namespace verbsd::datapath
