#pragma once

#include <chrono>

namespace verbsd {

using Duration = std::chrono::nanoseconds;

// Nothing in protocol/ reads a clock: the caller passes the current time.
using Time = std::chrono::time_point<std::chrono::steady_clock, Duration>;

inline constexpr Time kNever = Time::max();

// InfiniBand gives timeouts as an exponent: 4.096 microseconds times two to that power.
constexpr Duration IbTimeout(unsigned exponent) { return Duration(int64_t{4096} << exponent); }

}  // namespace verbsd
