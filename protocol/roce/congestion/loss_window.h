#pragma once

#include <algorithm>
#include <cstdint>

namespace verbsd::roce {

// The packets that a go-back-N requester may have in flight. A loss costs all of them, so it halves
// the window, which then grows by a few each round trip.
class LossWindow {
 public:
  static constexpr uint32_t kLeast = 8;
  static constexpr uint32_t kMost = 256;

  uint32_t packets() const { return packets_; }

  void OnLoss() {
    packets_ = std::max(packets_ / 2, kLeast);
    credit_ = 0;
  }

  void OnAcknowledged(uint32_t count) {
    if (packets_ == kMost) return;
    credit_ += count * kGrowth;
    const uint32_t more = credit_ / packets_;
    credit_ %= packets_;
    packets_ = std::min(packets_ + more, kMost);
  }

 private:
  static constexpr uint32_t kGrowth = 2;

  uint32_t packets_ = kMost;
  uint32_t credit_ = 0;
};

}  // namespace verbsd::roce
