#include "daemon/control/impatience.h"

#include <unistd.h>

#include <csignal>

#include "datapath/os/posix.h"

namespace verbsd::daemon {
namespace {

// Longer than the kernel's tick, so that setting the timer need not reprogram the hardware.
constexpr timespec kPatience{.tv_nsec = 10'000'000};

void Repeat(timer_t timer, timespec interval) {
  const itimerspec setting{.it_interval = interval, .it_value = interval};
  timer_settime(timer, 0, &setting, nullptr);
}

}  // namespace

Impatience::Impatience() {
  struct sigaction action {};
  action.sa_handler = [](int) {};
  action.sa_flags = SA_RESTART;
  CheckCall(sigaction(SIGRTMIN, &action, nullptr), "catching a timer's signal");
  sigevent event{.sigev_signo = SIGRTMIN, .sigev_notify = SIGEV_THREAD_ID};
  event._sigev_un._tid = gettid();
  CheckCall(timer_create(CLOCK_MONOTONIC, &event, &timer_), "creating a timer");
}

Impatience::Spell::Spell(const Impatience& impatience) : timer_(impatience.timer_) {
  Repeat(timer_, kPatience);
}

Impatience::Spell::~Spell() { Repeat(timer_, {}); }

}  // namespace verbsd::daemon
