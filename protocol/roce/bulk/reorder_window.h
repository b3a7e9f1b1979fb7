#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::roce::bulk {

// RACK's reordering window (RFC 8985): a packet is lost once one sent this much later has arrived.
// The window is zero until the network is seen to reorder.
class ReorderWindow {
 public:
  Duration width() const { return width_; }

  void OnReordered(Duration by) { Widen(by + by / 4); }

  // Duplicates at the peer mean spurious retransmissions, so the window doubles, once per RTT.
  void OnDuplicates(Time now, uint8_t total, Duration round_trip) {
    if (std::exchange(duplicates_, total) == total || now < doubled_at_ + round_trip) return;
    doubled_at_ = now;
    Widen(std::max(2 * width_, kFirstStep));
  }

  void OnLost() { width_ -= width_ / 512; }

 private:
  static constexpr Duration kFirstStep = std::chrono::microseconds(50);
  static constexpr Duration kMaxWidth = std::chrono::milliseconds(4);

  void Widen(Duration to) { width_ = std::clamp(to, width_, kMaxWidth); }

  Duration width_{};
  Time doubled_at_{};
  uint8_t duplicates_ = 0;
};

}  // namespace verbsd::roce::bulk
