#pragma once

#include <algorithm>
#include <chrono>

#include "protocol/time.h"

namespace verbsd::roce {

// Estimates the round-trip time (RFC 6298), and derives the probe and silence timeouts from it.
class RoundTrip {
 public:
  // Until a packet has been lost, a silent peer has most likely only been descheduled.
  static constexpr Duration kMinTimeout = std::chrono::milliseconds(5);
  static constexpr Duration kMinTimeoutAfterLoss = std::chrono::microseconds(100);

  void Add(Duration sample) {
    if (min_ == Duration::max()) {
      smoothed_ = sample;
      deviation_ = sample / 2;
    } else {
      deviation_ += (std::chrono::abs(sample - smoothed_) - deviation_) / 4;
      smoothed_ += (sample - smoothed_) / 8;
    }
    min_ = std::min(min_, sample);
    latest_ = sample;
  }
  void OnLoss() { lossy_ = true; }

  // All are zero until there is a sample.
  Duration latest() const { return latest_; }
  Duration smoothed() const { return smoothed_; }
  Duration min() const { return min_ == Duration::max() ? Duration::zero() : min_; }

  // The timeout doubles with each unanswered probe, or with every second where probes get lost too.
  Duration ProbeTimeout(unsigned probes) const {
    const Duration wait = smoothed_ + std::max(4 * deviation_, smoothed_ / 8);
    return std::max(wait, lossy_ ? kMinTimeoutAfterLoss : kMinTimeout) *
           (1 << std::min(lossy_ ? probes / 2 : probes, 16U));
  }

  // Packets unanswered for this long have left the peer's ring, and must not hold up other QPs.
  Duration SilenceTime() const { return std::chrono::milliseconds(20) + 2 * smoothed_; }

 private:
  Duration latest_{};
  Duration smoothed_{};
  Duration deviation_{};
  Duration min_ = Duration::max();
  bool lossy_ = false;
};

}  // namespace verbsd::roce
