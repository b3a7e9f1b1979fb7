#pragma once

#include <algorithm>
#include <cstdint>

#include "protocol/roce/congestion/round_trip.h"
#include "protocol/time.h"

namespace verbsd::roce {

// A QP's congestion window, in packets (docs/congestion.md).
//
// Go-back-N wastes all that follows a loss, so there every loss shrinks the window. Selective
// repair wastes nothing, and should yield only to a queue that overflows. Only an overflow loses a
// large part of the packets, and the RTT at that moment is that of the full queue: the ceiling.
// While the ceiling is known, any loss at an RTT near it is congestion, as it is to a TCP that
// shares the queue. Any other loss is taken to be random.
class CongestionWindow {
 public:
  // The window of a standard QP that has lost nothing.
  static constexpr uint32_t kMaxStandard = 256;

  uint32_t standard() const { return std::min(packets_, kMaxStandard); }
  // Each standard burst gets an ACK, and the others keep the path busy while that returns. A burst
  // costs system calls at both ends, so a small window has only two.
  uint32_t burst() const { return std::max(standard() / 4, std::min(standard() / 2, 10U)); }
  // Until there is congestion, only the receiver's grant limits selective repair.
  uint32_t selective() const { return packets_; }
  // The packets that are in transit on a long path, and so take no room in any queue.
  uint32_t in_transit() const { return in_transit_; }

  void OnAcknowledged(uint32_t packets);
  void OnGoBackN(const RoundTrip& round_trip);

  // Selective repair reports through these. `grant` is the packets that the receiver can queue.
  void OnArrived(Time now, uint32_t packets, uint32_t grant, const RoundTrip& round_trip);
  // `newest_sent` is when the last of the packets was sent.
  void OnLost(Time now, uint32_t packets, Time newest_sent, const RoundTrip& round_trip);

 private:
  static constexpr uint32_t kUnlimited = 1 << 22;

  void Grow(uint32_t credit, uint32_t limit);
  void EndRound(Time now, const RoundTrip& round_trip);
  // Returns how full the queue has lately been, as a fraction of the ceiling.
  double Fullness(const RoundTrip& round_trip) const;

  uint32_t packets_ = kUnlimited;
  uint32_t credit_ = 0;            // The window grows by a step for each window of credit.
  uint32_t limit_ = kMaxStandard;  // The most that the grant and the path have room for.
  Time reduced_at_{};

  uint32_t excess_loss_ = 0;  // A cumulative sum, which grows only while loss is heavy.
  Duration ceiling_{};        // This is zero unless a queue has lately overflowed.
  Time ceiling_expiry_{};

  Time round_start_{};
  uint32_t round_arrivals_ = 0;
  Duration round_peak_{};  // The longest RTT of this round, and of the one before.
  Duration last_round_peak_{};
  uint32_t in_transit_ = 0;
};

}  // namespace verbsd::roce
