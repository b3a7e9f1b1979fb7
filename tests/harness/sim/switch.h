#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "protocol/time.h"

namespace verbsd::sim {

// One output port of a switch: a link with a rate, behind a queue that is finite and can mark.
struct SwitchPort {
  // Ethernet's header, FCS, preamble and gap.
  static constexpr size_t kFraming = 38;

  double bits_per_second = 10e9;
  size_t queue_bytes = 1 << 20;
  // RED, as DCQCN has it: between these depths the chance of a mark rises to `most_marking`, and
  // beyond them it is certain.
  size_t mark_from = SIZE_MAX;
  size_t mark_all_from = SIZE_MAX;
  double most_marking = 0.1;

  uint64_t dropped = 0;
  Time idle_at{};

  double QueuedBytes(Time now) const {
    return static_cast<double>(std::max(idle_at - now, Duration{}).count()) * bits_per_second / 8e9;
  }

  double MarkingChance(Time now) const {
    const double over = QueuedBytes(now) - static_cast<double>(mark_from);
    if (over <= 0) return 0;
    const auto range = static_cast<double>(mark_all_from - mark_from);
    return over >= range ? 1 : most_marking * over / range;
  }

  // Returns when the datagram will have left, or nothing if the queue is full.
  std::optional<Time> Enqueue(Time now, size_t size) {
    const auto bytes = static_cast<double>(size + kFraming);
    if (QueuedBytes(now) + bytes > static_cast<double>(queue_bytes)) {
      ++dropped;
      return std::nullopt;
    }
    idle_at =
        std::max(idle_at, now) + Duration(static_cast<int64_t>(bytes * 8e9 / bits_per_second));
    return idle_at;
  }
};

}  // namespace verbsd::sim
