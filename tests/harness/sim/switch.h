#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "protocol/time.h"

namespace verbsd::sim {

// An egress port of a switch: a link of limited rate, fed by a finite queue that can mark ECN.
struct SwitchPort {
  // The bytes of Ethernet's header, FCS, preamble and interframe gap.
  static constexpr size_t kEthernetOverhead = 38;

  double bits_per_second = 10e9;
  size_t queue_bytes = 1 << 20;
  // Marking follows RED, as in DCQCN. Between queue depths of Kmin and Kmax bytes its probability
  // rises to Pmax, and above Kmax every packet is marked.
  size_t ecn_kmin = SIZE_MAX;
  size_t ecn_kmax = SIZE_MAX;
  double ecn_pmax = 0.1;

  uint64_t dropped = 0;
  Time idle_at{};

  double QueuedBytes(Time now) const {
    return static_cast<double>(std::max(idle_at - now, Duration{}).count()) * bits_per_second / 8e9;
  }

  double MarkingChance(Time now) const {
    const double over = QueuedBytes(now) - static_cast<double>(ecn_kmin);
    if (over <= 0) return 0;
    const auto range = static_cast<double>(ecn_kmax - ecn_kmin);
    return over >= range ? 1 : ecn_pmax * over / range;
  }

  // Returns when the datagram will have left, or nothing if the queue is full.
  std::optional<Time> Enqueue(Time now, size_t size) {
    const auto bytes = static_cast<double>(size + kEthernetOverhead);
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
