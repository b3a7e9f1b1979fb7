#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "datapath/os/list.h"
#include "protocol/time.h"

namespace verbsd {

class Timer : public ListHook<Timer> {
 public:
  virtual ~Timer() = default;
  virtual void OnExpiry(Time now) = 0;

 private:
  friend class TimerWheel;
  Time due_ = kNever;
};

// A hashed timing wheel with two levels. Timers are never postponed or cancelled: an ACK timeout
// moves with every ACK, and it is cheaper to let it fire early and have its owner check the time.
class TimerWheel {
 public:
  static constexpr Duration kTick{1 << 13};

  // Makes sure that the timer fires no later than a tick after `due`.
  void ArmBy(Timer& timer, Time due);
  void Advance(Time now);
  // Returns a time before which no timer fires.
  Time NextExpiry() const;

 private:
  static constexpr int64_t kSlots = 8192;

  template <int64_t TickNs>
  class Level {
   public:
    static constexpr Duration kTickLength{TickNs};

    int64_t next_tick() const { return tick_; }
    void Insert(Timer& timer, int64_t tick);
    // Calls `serve` with the list of timers of each tick up to `now`.
    void Advance(Time now, auto serve);
    Time NextExpiry() const;

   private:
    Time FindNextExpiry() const;

    int64_t tick_ = 0;                         // The first tick that has not been served.
    mutable std::optional<Time> next_expiry_;  // A worker asks before each sleep.
    std::array<uint64_t, kSlots / 64> occupied_{};
    std::array<List<Timer>, kSlots> slots_;
  };

  void Insert(Timer& timer);

  Level<kTick.count()> near_;
  // Timers beyond one revolution of `near_` wait here, or they would cause a wake-up in each one.
  Level<kTick.count() * kSlots / 2> far_;
};

}  // namespace verbsd
