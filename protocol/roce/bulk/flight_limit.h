#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "protocol/roce/congestion/round_trip.h"
#include "protocol/time.h"

namespace verbsd::roce::bulk {

// Limits a leg's packets in flight to the bandwidth-delay product plus those that may be queued.
class FlightLimit {
 public:
  uint32_t on_path() const { return on_path_; }
  uint32_t queued() const { return credit_ / kLossCost; }
  uint32_t total() const { return on_path() + queued(); }

  // The limit falls by one for a loss, and rises by one for eight arrivals. Random loss thus leaves
  // it at the grant, and an overflowing queue lowers it to that queue's size.
  void OnLost() { credit_ = std::max(credit_, kMin + kLossCost) - kLossCost; }

  void OnArrived(Time now, uint32_t count, uint32_t granted, const RoundTrip& round_trip) {
    credit_ = std::min(credit_ + count, granted * kLossCost);
    arrived_ += count;
    const Duration round = now - round_start_;
    if (round < std::max(round_trip.smoothed(), kLongPath)) return;
    const Duration path = round_trip.min() < kLongPath ? Duration::zero() : round_trip.min();
    on_path_ = static_cast<uint32_t>(std::exchange(arrived_, 0) * path / round);
    round_start_ = now;
  }

 private:
  static constexpr uint32_t kLossCost = 8;
  static constexpr uint32_t kMin = 4 * kLossCost;
  // A shorter RTT may be all queueing delay, and the grant alone fills such a path.
  static constexpr Duration kLongPath = std::chrono::milliseconds(1);

  uint32_t credit_ = UINT16_MAX * kLossCost;
  uint32_t on_path_ = 0;  // The delivery rate times the minimum RTT.
  uint32_t arrived_ = 0;
  Time round_start_{};
};

}  // namespace verbsd::roce::bulk
