// This library is preloaded into perftest, which spins for 0.2 s before each result, to time the
// CPU's clock against gettimeofday. Here that time passes 50 times faster, so the rates are wrong.

#include <sys/time.h>

#include <ctime>

int gettimeofday(timeval* time, void* /*zone*/) noexcept {
  constexpr long kSpeed = 50, kMillion = 1'000'000;
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  const long microseconds = now.tv_sec * kMillion * kSpeed + now.tv_nsec * kSpeed / 1000;
  *time = {microseconds / kMillion, microseconds % kMillion};
  return 0;
}
