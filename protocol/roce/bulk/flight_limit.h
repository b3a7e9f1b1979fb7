#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "protocol/roce/congestion/round_trip.h"
#include "protocol/time.h"

namespace verbsd::roce::bulk {

// How many packets a leg may have in flight: those that fill the path, and those that may queue.
class FlightLimit {
 public:
  uint32_t on_path() const { return on_path_; }
  uint32_t queued() const { return credit_ / kLossCost; }
  uint32_t total() const { return on_path() + queued(); }

  // A loss costs one packet and eight arrivals earn one. So stray loss leaves the grant in force,
  // and a queue that overflows takes the limit down to what it holds.
  void OnLost() { credit_ = std::max(credit_, kLeast + kLossCost) - kLossCost; }

  void OnArrived(Time now, uint32_t count, uint32_t granted, const RoundTrip& round_trip) {
    credit_ = std::min(credit_ + count, granted * kLossCost);
    arrived_ += count;
    const Duration round = now - round_start_;
    if (round < std::max(round_trip.smoothed(), kLongPath)) return;
    const Duration path = round_trip.least() < kLongPath ? Duration::zero() : round_trip.least();
    on_path_ = static_cast<uint32_t>(std::exchange(arrived_, 0) * path / round);
    round_start_ = now;
  }

 private:
  static constexpr uint32_t kLossCost = 8;
  static constexpr uint32_t kLeast = 4 * kLossCost;
  // Anything shorter may be all queue, and the grant is enough to fill it.
  static constexpr Duration kLongPath = std::chrono::milliseconds(1);

  uint32_t credit_ = UINT16_MAX * kLossCost;
  uint32_t on_path_ = 0;  // The delivery rate times the least round trip.
  uint32_t arrived_ = 0;
  Time round_start_{};
};

}  // namespace verbsd::roce::bulk
