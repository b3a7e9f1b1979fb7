#include "protocol/roce/congestion/dcqcn.h"

#include <algorithm>

namespace verbsd::roce {
namespace {

constexpr Duration kRatePeriod = std::chrono::milliseconds(1);
constexpr double kAlphaGain = 1.0 / 16;
constexpr double kMinRate = 2000;
constexpr double kAdditiveIncrease = 300;
constexpr uint32_t kFastRecoveryPeriods = 2;
constexpr uint32_t kAdditivePeriods = 16;

}  // namespace

void Dcqcn::OnCnp(Time now, double measured_rate) {
  const double rate = std::max(std::min(RateAt(now), 2 * measured_rate), kMinRate);
  // Consecutive CNPs report the same queue, which is slow to drain, so the target falls less.
  target_ = quiet_periods_ > 0 || target_ >= kLineRate ? rate : std::min(target_, 2 * rate);
  current_ = std::max(rate * (1 - alpha_ / 2), kMinRate);
  alpha_ += kAlphaGain * (1 - alpha_);
  period_start_ = now;
  quiet_periods_ = 0;
}

// The rate rises in DCQCN's three stages: fast recovery, additive increase and hyper increase.
double Dcqcn::RateAt(Time now) {
  for (; current_ < kLineRate && now - period_start_ >= kRatePeriod; period_start_ += kRatePeriod) {
    alpha_ *= 1 - kAlphaGain;
    if (++quiet_periods_ > kFastRecoveryPeriods) {
      const uint32_t steps = std::max(quiet_periods_, kAdditivePeriods) - kAdditivePeriods + 1;
      target_ += steps * kAdditiveIncrease;
    }
    current_ = (current_ + target_) / 2;
  }
  return current_;
}

}  // namespace verbsd::roce
