#include "datapath/timer_wheel.h"

#include <algorithm>
#include <bit>

namespace verbsd::datapath {

void TimerWheel::ArmBy(Timer& timer, Time due) {
  if (due == kNever || (timer.is_linked() && timer.due_ <= due)) return;
  timer.unlink();
  timer.due_ = due;
  Insert(timer);
}

void TimerWheel::Insert(Timer& timer) {
  const int64_t tick = std::max(tick_, (timer.due_ + kTick - Duration(1)) / kTick);
  const size_t slot = static_cast<size_t>(tick) % kSlots;
  slots_[slot].push_back(timer);
  occupied_[slot / 64] |= uint64_t{1} << slot % 64;
}

void TimerWheel::Advance(Time now) {
  const int64_t last = now / kTick;
  // After a long sleep, one turn visits every timer.
  tick_ = std::max(tick_, last + 1 - int64_t{kSlots});
  while (tick_ <= last) {
    const size_t slot = static_cast<size_t>(tick_) % kSlots;
    const uint64_t ahead = occupied_[slot / 64] >> slot % 64;
    if (ahead & 1) {
      ++tick_;
      Expire(slot, now);
    } else {
      const int empty = ahead == 0 ? 64 - static_cast<int>(slot % 64) : std::countr_zero(ahead);
      tick_ = std::min(tick_ + empty, last + 1);
    }
  }
}

void TimerWheel::Expire(size_t slot, Time now) {
  List<Timer, Timer> timers;
  timers.swap(slots_[slot]);
  occupied_[slot / 64] &= ~(uint64_t{1} << slot % 64);
  while (!timers.empty()) {
    Timer& timer = timers.front();
    timers.pop_front();
    if (timer.due_ <= now) {
      timer.OnExpiry(now);
    } else {
      Insert(timer);  // It belongs to a later turn.
    }
  }
}

Time TimerWheel::NextExpiry() const {
  for (int64_t tick = tick_; tick < tick_ + int64_t{kSlots};) {
    const size_t slot = static_cast<size_t>(tick) % kSlots;
    const uint64_t ahead = occupied_[slot / 64] >> slot % 64;
    if (ahead != 0) return (tick + std::countr_zero(ahead)) * kTick;
    tick += 64 - static_cast<int64_t>(slot % 64);
  }
  return kNever;
}

}  // namespace verbsd::datapath
