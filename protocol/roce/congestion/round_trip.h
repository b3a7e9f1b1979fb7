#pragma once

#include <algorithm>
#include <chrono>

#include "protocol/time.h"

namespace verbsd::roce {

// The measured round trip (RFC 6298), and how long a silence may last before a probe breaks it.
class RoundTrip {
 public:
  // Until something has been lost, silence most likely means that the peer is off its core.
  static constexpr Duration kLeastWait = std::chrono::milliseconds(5);
  static constexpr Duration kLeastWaitAfterLoss = std::chrono::microseconds(250);

  void Add(Duration sample) {
    if (least_ == Duration::max()) {
      smoothed_ = sample;
      deviation_ = sample / 2;
    } else {
      deviation_ += (std::chrono::abs(sample - smoothed_) - deviation_) / 4;
      smoothed_ += (sample - smoothed_) / 8;
    }
    least_ = std::min(least_, sample);
  }
  void OnLoss() { lossy_ = true; }

  // Both are zero until there is a sample.
  Duration smoothed() const { return smoothed_; }
  Duration least() const { return least_ == Duration::max() ? Duration::zero() : least_; }

  // Each probe that brought no news doubles it.
  Duration ProbeWait(unsigned probes) const { return Wait(4 * deviation_, probes); }
  // For a probe that costs next to nothing, and so need not allow for the odd slow answer.
  Duration ShortProbeWait(unsigned probes) const {
    return Wait(std::min(4 * deviation_, smoothed_ / 2), probes);
  }

  // Packets unanswered for this long have left the peer's ring, and must not hold up other QPs.
  Duration StallTime() const { return std::chrono::milliseconds(20) + 2 * smoothed_; }

 private:
  Duration Wait(Duration margin, unsigned probes) const {
    const Duration wait = smoothed_ + std::max(margin, smoothed_ / 8);
    return std::max(wait, lossy_ ? kLeastWaitAfterLoss : kLeastWait) * (1 << std::min(probes, 16U));
  }

  Duration smoothed_{};
  Duration deviation_{};
  Duration least_ = Duration::max();
  bool lossy_ = false;
};

}  // namespace verbsd::roce
