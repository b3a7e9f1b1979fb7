#pragma once

#include <algorithm>
#include <cstdint>

namespace verbsd::tcp {

// The congestion window (RFC 5681), counted in bytes. At a data centre's round trip times, CUBIC
// would stay in the region where it imitates this.
class Congestion {
 public:
  Congestion(int64_t smss, bool syn_was_lost)
      : smss_(smss), cwnd_(syn_was_lost ? smss : initial_window()) {}

  int64_t cwnd() const { return cwnd_; }

  // For new data that was sent with the window full, outside fast recovery.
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

  // Equation 4. What limited transmit and recovery sent beyond the window does not count.
  void OnLoss(int64_t flight_size) {
    cwnd_ = ssthresh_ = std::max(std::min(flight_size, cwnd_) / 2, 2 * smss_);
    bytes_acked_ = 0;
  }

  void OnTimeout() { cwnd_ = smss_; }
  void OnIdle() { cwnd_ = std::min(cwnd_, initial_window()); }

 private:
  // Segments for one ACK in slow start. The RFC has one, but receivers now acknowledge by bursts.
  static constexpr int64_t kMaxGrowth = 8;

  // RFC 6928.
  int64_t initial_window() const {
    return std::min(10 * smss_, std::max<int64_t>(2 * smss_, 14600));
  }

  int64_t smss_;
  int64_t cwnd_;
  int64_t ssthresh_ = INT64_MAX;
  int64_t bytes_acked_ = 0;
};

}  // namespace verbsd::tcp
