#include "datapath/os/timer_wheel.h"

#include <algorithm>
#include <bit>

#include "protocol/assert.h"

namespace verbsd {

template <int64_t TickNs>
void TimerWheel::Level<TickNs>::Insert(Timer& timer, int64_t tick) {
  VERBSD_ASSERT(!timer.is_linked() && timer.due_ != kNever);
  const auto slot = static_cast<size_t>(std::max(tick_, tick) % kSlots);
  slots_[slot].push_back(timer);
  next_expiry_.reset();
  occupied_[slot / 64] |= uint64_t{1} << slot % 64;
}

template <int64_t TickNs>
void TimerWheel::Level<TickNs>::Advance(Time now, auto serve) {
  const int64_t last = now.time_since_epoch() / kTickLength;
  // After a long sleep, one revolution is enough to visit every timer.
  tick_ = std::max(tick_, last + 1 - kSlots);
  while (tick_ <= last) {
    const auto slot = static_cast<size_t>(tick_ % kSlots);
    const uint64_t ahead = occupied_[slot / 64] >> slot % 64;
    if (ahead & 1) {
      ++tick_;
      List<Timer> timers;
      timers.swap(slots_[slot]);
      occupied_[slot / 64] &= ~(uint64_t{1} << slot % 64);
      next_expiry_.reset();
      serve(timers);
    } else {
      const int empty = ahead == 0 ? 64 - static_cast<int>(slot % 64) : std::countr_zero(ahead);
      tick_ = std::min(tick_ + empty, last + 1);
    }
  }
}

template <int64_t TickNs>
Time TimerWheel::Level<TickNs>::NextExpiry() const {
  if (!next_expiry_) next_expiry_ = FindNextExpiry();
  return *next_expiry_;
}

template <int64_t TickNs>
Time TimerWheel::Level<TickNs>::FindNextExpiry() const {
  for (int64_t tick = tick_; tick < tick_ + kSlots;) {
    const auto slot = static_cast<size_t>(tick % kSlots);
    const uint64_t ahead = occupied_[slot / 64] >> slot % 64;
    if (ahead != 0) return Time((tick + std::countr_zero(ahead)) * kTickLength);
    tick += 64 - static_cast<int64_t>(slot % 64);
  }
  return kNever;
}

void TimerWheel::ArmBy(Timer& timer, Time due) {
  if (due == kNever || (timer.is_linked() && timer.due_ <= due)) return;
  timer.unlink();
  timer.due_ = due;
  Insert(timer);
}

void TimerWheel::Insert(Timer& timer) {
  const Duration due = timer.due_.time_since_epoch();
  const int64_t tick = (due + kTick - Duration(1)) / kTick;
  if (tick <= near_.next_tick() + kSlots) return near_.Insert(timer, tick);
  far_.Insert(timer, due / decltype(far_)::kTickLength);
}

void TimerWheel::Advance(Time now) {
  const auto serve = [&](List<Timer>& timers) {
    while (!timers.empty()) {
      Timer& timer = timers.front();
      timers.pop_front();
      if (timer.due_ <= now) {
        timer.OnExpiry(now);
      } else {
        Insert(timer);
      }
    }
  };
  near_.Advance(now, serve);
  far_.Advance(now, serve);
}

Time TimerWheel::NextExpiry() const { return std::min(near_.NextExpiry(), far_.NextExpiry()); }

}  // namespace verbsd
