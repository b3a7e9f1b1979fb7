#pragma once

#include <csignal>
#include <ctime>

#include <absl/cleanup/cleanup.h>

#include "datapath/os/posix.h"

namespace verbsd::daemon {

// Closing a descriptor that a client has sent can block for as long as the client's SO_LINGER says.
// The kernel closes those that we never receive, so we cannot clear that option on all of them
// first. A signal ends the wait in close, and other system calls restart after it.
class InterruptTimer {
 public:
  InterruptTimer() {
    struct sigaction action {};
    action.sa_handler = [](int) {};
    action.sa_flags = SA_RESTART;
    CheckCall(sigaction(SIGRTMIN, &action, nullptr), "catching a timer's signal");
    sigevent event{.sigev_signo = SIGRTMIN, .sigev_notify = SIGEV_THREAD_ID};
    event._sigev_un._tid = gettid();
    CheckCall(timer_create(CLOCK_MONOTONIC, &event, &timer_), "creating a timer");
  }
  InterruptTimer(InterruptTimer&&) = delete;
  ~InterruptTimer() { timer_delete(timer_); }

  // Signals the thread that created the timer at intervals, until the result is destroyed.
  [[nodiscard]] auto InterruptBlockingCalls() const {
    // The interval exceeds the kernel's tick, so setting the timer need not reprogram the hardware.
    SetInterval({.tv_nsec = 10'000'000});
    return absl::Cleanup([this] { SetInterval({}); });
  }

 private:
  void SetInterval(timespec interval) const {
    const itimerspec setting{.it_interval = interval, .it_value = interval};
    timer_settime(timer_, 0, &setting, nullptr);
  }

  timer_t timer_{};
};

}  // namespace verbsd::daemon
