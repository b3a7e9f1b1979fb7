#pragma once

#include <algorithm>
#include <optional>

#include "protocol/time.h"

namespace verbsd::tcp {

using namespace std::chrono_literals;

// The retransmission timeout (RFC 6298).
class Rto {
 public:
  static constexpr Duration kInitial = 1s;
  // As in Linux. The RFC's second is for paths a thousand times longer than ours.
  static constexpr Duration kMin = 200ms;
  static constexpr Duration kMax = 60s;

  void OnSample(Duration rtt) {
    rttvar_ = srtt_ ? (3 * rttvar_ + std::chrono::abs(*srtt_ - rtt)) / 4 : rtt / 2;
    srtt_ = srtt_ ? (7 * *srtt_ + rtt) / 8 : rtt;
    value_ = std::clamp(*srtt_ + std::max(kGranularity, 4 * rttvar_), kMin, kMax);
  }
  void BackOff() { value_ = std::min(2 * value_, kMax); }

  Duration value() const { return value_; }
  std::optional<Duration> srtt() const { return srtt_; }

 private:
  static constexpr Duration kGranularity = 1ms;

  std::optional<Duration> srtt_;
  Duration rttvar_{};
  // Data is sent with no sample only after a handshake that timed out (5.7).
  Duration value_ = 3s;
};

}  // namespace verbsd::tcp
