#pragma once

#include <algorithm>
#include <cstdint>

namespace verbsd::roce {

// A go-back-N requester's congestion window: a loss halves it, and each RTT adds kGrowth packets.
class LossWindow {
 public:
  static constexpr uint32_t kMin = 8;
  static constexpr uint32_t kMax = 256;

  uint32_t packets() const { return packets_; }

  void OnLoss() {
    packets_ = std::max(packets_ / 2, kMin);
    credit_ = 0;
  }

  void OnAcknowledged(uint32_t count) {
    if (packets_ == kMax) return;
    credit_ += count * kGrowth;
    const uint32_t more = credit_ / packets_;
    credit_ %= packets_;
    packets_ = std::min(packets_ + more, kMax);
  }

 private:
  static constexpr uint32_t kGrowth = 2;

  uint32_t packets_ = kMax;
  uint32_t credit_ = 0;
};

}  // namespace verbsd::roce
