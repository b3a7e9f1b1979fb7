#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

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

// A hashed timing wheel. Timers are never postponed or cancelled: an ACK timer moves with every
// ACK, and it is cheaper to let it fire early and have its owner look at the time.
class TimerWheel {
 public:
  static constexpr Duration kTick{1 << 13};

  // Makes sure that the timer fires no later than a tick after `due`.
  void ArmBy(Timer& timer, Time due);
  // Fires the timers that are due.
  void Advance(Time now);
  // Nothing fires before this.
  Time NextExpiry() const;

 private:
  static constexpr int64_t kSlots = 8192;

  template <int64_t TickNs>
  class Level {
   public:
    static constexpr Duration kLength{TickNs};

    int64_t next_tick() const { return tick_; }
    void Insert(Timer& timer, int64_t tick);
    // Calls `serve` with the timers of each tick that has come.
    void Advance(Time now, auto serve);
    Time NextExpiry() const;

   private:
    int64_t tick_ = 0;  // The first that has not been served.
    std::array<uint64_t, kSlots / 64> occupied_{};
    std::array<List<Timer>, kSlots> slots_;
  };

  void Insert(Timer& timer);

  Level<kTick.count()> near_;
  // Those due after more than a turn of `near_`, where each would wake the worker once a turn.
  Level<kTick.count() * kSlots / 2> far_;
};

}  // namespace verbsd
