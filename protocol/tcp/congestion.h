#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "protocol/time.h"

namespace verbsd::tcp {

using namespace std::chrono_literals;

// Reno's congestion window (RFC 5681), in bytes. At a data centre's round-trip times, CUBIC would
// stay in its Reno-friendly region.
class Congestion {
 public:
  Congestion(int64_t smss, bool syn_was_lost)
      : smss_(smss), cwnd_(syn_was_lost ? smss : initial_window()) {}

  int64_t cwnd() const { return cwnd_; }

  // Handles an ACK of new data that was sent while cwnd was the limit, outside fast recovery.
  void OnAck(int64_t bytes) {
    if (cwnd_ < ssthresh_) {
      cwnd_ = std::min(cwnd_ + std::min(bytes, kMaxGrowth * smss_), ssthresh_);
      return;
    }
    bytes_acked_ += bytes;
    if (bytes_acked_ >= cwnd_) {
      bytes_acked_ -= cwnd_;
      cwnd_ += smss_;
    }
  }

  // Applies equation 4, without the data that limited transmit and recovery sent beyond cwnd.
  void OnLoss(int64_t flight_size) {
    cwnd_ = ssthresh_ = std::max(std::min(flight_size, cwnd_) / 2, 2 * smss_);
    bytes_acked_ = 0;
  }

  void OnTimeout() { cwnd_ = smss_; }
  void OnIdle() { cwnd_ = std::min(cwnd_, initial_window()); }

 private:
  // In slow start an ACK adds up to this many segments, not the RFC's one, as ACKs cover bursts.
  static constexpr int64_t kMaxGrowth = 8;

  // The initial window follows RFC 6928.
  int64_t initial_window() const {
    return std::min(10 * smss_, std::max<int64_t>(2 * smss_, 14600));
  }

  int64_t smss_;
  int64_t cwnd_;
  int64_t ssthresh_ = INT64_MAX;
  int64_t bytes_acked_ = 0;
};

// The retransmission timeout (RFC 6298).
class Rto {
 public:
  static constexpr Duration kInitial = 1s;
  // This is Linux's minimum. The RFC's one second suits paths a thousand times longer.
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
  // This initial value is used only after a handshake that timed out (5.7).
  Duration value_ = 3s;
};

}  // namespace verbsd::tcp
