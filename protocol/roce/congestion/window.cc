#include "protocol/roce/congestion/window.h"

#include <utility>

namespace verbsd::roce {
namespace {

constexpr uint32_t kSteps = 4;  // Growth is counted in this many steps to a packet.

constexpr uint32_t kMinStandard = 8;
constexpr uint32_t kStandardGrowth = 2;  // Packets for each RTT.
// After a loss the window covers this many minimum RTTs, but it always shrinks a little.
constexpr double kPathMargin = 1.25;
constexpr double kMostKept = 0.95;
// A longer minimum RTT may be a queue that others keep full, and then a loss halves the window.
constexpr Duration kShortPath = std::chrono::microseconds(200);
// The RTT of a short path is mostly the hosts' own work, which a smaller window would leave idle.
constexpr uint32_t kMinOnShortPath = 16;

constexpr uint32_t kMinSelective = 4;

// Loss is heavy once it has exceeded one packet in six by 16 packets.
constexpr uint32_t kArrivalsPerLoss = 5;
constexpr uint32_t kHeavyLoss = 16 * kArrivalsPerLoss;

constexpr double kNearlyFull = 0.85;
constexpr double kHalfFull = 0.5;
constexpr double kNearlyEmpty = 0.125;
// The bottleneck may change, so a ceiling lapses unless a loss near it confirms it within this time
// or this many RTTs.
constexpr Duration kCeilingLife = std::chrono::seconds(1);
constexpr int kCeilingRounds = 256;

// A shorter RTT may be all queueing delay, and the grant alone fills such a path.
constexpr Duration kLongPath = std::chrono::milliseconds(1);

}  // namespace

void CongestionWindow::OnAcknowledged(uint32_t packets) {
  if (packets_ < kMaxStandard) Grow(kSteps * packets * kStandardGrowth, kMaxStandard);
}

// What is queued behind a loss is wasted, and an idle path is too. So the window shrinks by the
// part of the RTT that is queueing delay, as in H-TCP (Leith and Shorten, 2004).
void CongestionWindow::OnGoBackN(const RoundTrip& round_trip) {
  const std::chrono::duration<double> base = round_trip.min();
  if (base == Duration::zero() || base > kShortPath) {
    packets_ = std::max(standard() / 2, kMinStandard);
  } else {
    const double kept = std::clamp(kPathMargin * base / round_trip.latest(), 0.5, kMostKept);
    packets_ = std::max(static_cast<uint32_t>(kept * standard()), kMinOnShortPath);
  }
  credit_ = 0;
}

void CongestionWindow::Grow(uint32_t credit, uint32_t limit) {
  credit_ += credit;
  const uint32_t more = credit_ / (kSteps * packets_);
  credit_ %= kSteps * packets_;
  packets_ = packets_ + more < limit ? packets_ + more : kUnlimited;
}

void CongestionWindow::OnArrived(Time now, uint32_t packets, uint32_t grant,
                                 const RoundTrip& round_trip) {
  excess_loss_ -= std::min(excess_loss_, packets);
  round_arrivals_ += packets;
  round_peak_ = std::max(round_peak_, round_trip.latest());
  if (now - round_start_ >= round_trip.smoothed()) EndRound(now, round_trip);
  limit_ = in_transit_ + grant;
  if (packets_ == kUnlimited) return;
  // A QP loses fewer packets than a burstier TCP in the same queue, so it makes up for that by
  // growing only a step for each RTT. With no queue it grows by an eighth.
  const uint32_t steps =
      Fullness(round_trip) > kNearlyEmpty ? 1 : kSteps * std::max(packets_ / 8, 1U);
  Grow(packets * steps, std::max(limit_, kMaxStandard));
}

void CongestionWindow::EndRound(Time now, const RoundTrip& round_trip) {
  const Duration round = now - std::exchange(round_start_, now);
  const uint32_t arrivals = std::exchange(round_arrivals_, 0);
  in_transit_ =
      round_trip.min() < kLongPath ? 0 : static_cast<uint32_t>(arrivals * round_trip.min() / round);
  last_round_peak_ = std::exchange(round_peak_, {});
  if (now >= ceiling_expiry_) ceiling_ = {};
}

void CongestionWindow::OnLost(Time now, uint32_t packets, Time newest_sent,
                              const RoundTrip& round_trip) {
  // One reduction answers for all that was in flight at the time.
  if (newest_sent <= reduced_at_) return;
  excess_loss_ += packets * kArrivalsPerLoss;
  if (excess_loss_ >= kHeavyLoss) {
    ceiling_ = std::max(round_peak_, last_round_peak_);
    excess_loss_ = 0;
  } else if (Fullness(round_trip) < kHalfFull) {
    return;
  }
  if (Fullness(round_trip) >= kNearlyFull) {
    ceiling_expiry_ = now + std::max(kCeilingLife, kCeilingRounds * round_trip.smoothed());
  }
  packets_ = std::max(std::min(packets_, limit_) / 2, kMinSelective);
  credit_ = 0;
  reduced_at_ = now;
}

double CongestionWindow::Fullness(const RoundTrip& round_trip) const {
  if (ceiling_ <= round_trip.min()) return 0;
  const std::chrono::duration<double> queued =
      std::max(round_peak_, last_round_peak_) - round_trip.min();
  return queued / (ceiling_ - round_trip.min());
}

}  // namespace verbsd::roce
