#pragma once

#include <sys/timerfd.h>

#include "datapath/os/posix.h"
#include "protocol/time.h"

namespace verbsd::datapath {

// Ends a worker's sleeps. A timeout on each would set and cancel a hardware timer every time, which
// in a virtual machine costs as much as the wake-up. This is left to ring early instead.
class Alarm {
 public:
  // Signals an edge each time that it rings.
  int fd() const { return timer_.get(); }

  void RingBy(Time due, Time now) {
    if (due == kNever || (now < set_for_ && set_for_ <= due)) return;
    const auto seconds = std::chrono::floor<std::chrono::seconds>(due);
    const itimerspec when{.it_value = {seconds.count(), (due - seconds).count()}};
    timerfd_settime(fd(), TFD_TIMER_ABSTIME, &when, nullptr);
    set_for_ = due;
  }

  // It may have rung since the caller last looked at the clock.
  void OnRing() { set_for_ = {}; }

 private:
  UniqueFd timer_{CheckCall(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "creating a timer")};
  Time set_for_{};
};

}  // namespace verbsd::datapath
