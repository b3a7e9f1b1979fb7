#pragma once

#include <chrono>
#include <cstdint>

#include "protocol/time.h"

namespace verbsd::roce {

// DCQCN's reaction point (Zhu and others, SIGCOMM 2015): it computes a rate, in packets a second,
// from CNPs. Its timers are longer than a NIC's, and are evaluated lazily by RateAt.
class Dcqcn {
 public:
  // A notification point sends a QP's peer no more than one CNP in this time.
  static constexpr Duration kCnpInterval = std::chrono::microseconds(500);
  // No worker is this fast, so a QP that has recovered to it needs no limit.
  static constexpr double kLineRate = 20e6;

  // Software has no line rate to cut from, so the caller passes the QP's measured rate.
  void OnCnp(Time now, double measured_rate);
  double RateAt(Time now);

 private:
  double current_ = kLineRate;
  double target_ = kLineRate;
  double alpha_ = 1;
  Time period_start_ = kNever;
  uint32_t quiet_periods_ = 0;
};

}  // namespace verbsd::roce
