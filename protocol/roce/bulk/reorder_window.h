#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::roce::bulk {

// How much later than a missing packet another must have been sent, for its arrival to show a loss
// (after RACK, RFC 8985). It is zero until the network is seen to reorder.
class ReorderWindow {
 public:
  Duration width() const { return width_; }

  void OnOvertaken(Duration by) { Widen(by + by / 4); }

  // The peer counts the packets that it got twice, which were taken for lost too soon.
  void OnDuplicates(Time now, uint8_t total, Duration round_trip) {
    if (std::exchange(duplicates_, total) == total || now < doubled_ + round_trip) return;
    doubled_ = now;
    Widen(std::max(2 * width_, kFirstStep));
  }

  void OnLost() { width_ -= width_ / 512; }

 private:
  static constexpr Duration kFirstStep = std::chrono::microseconds(50);
  static constexpr Duration kWidest = std::chrono::milliseconds(4);

  void Widen(Duration to) { width_ = std::clamp(to, width_, kWidest); }

  Duration width_{};
  Time doubled_{};
  uint8_t duplicates_ = 0;
};

}  // namespace verbsd::roce::bulk
