#include "protocol/roce/congestion/pacer.h"

#include <algorithm>
#include <utility>

namespace verbsd::roce {
namespace {

using Seconds = std::chrono::duration<double>;

constexpr Duration kMeterInterval = std::chrono::milliseconds(1);

// A batch holds this much time's packets, so that a fast QP needs no timer for each packet.
constexpr Seconds kBatchTime = std::chrono::microseconds(50);

double BatchAt(double rate) { return std::max(rate * kBatchTime.count(), 1.0); }

}  // namespace

void Pacer::OnCnp(Time now) {
  if (!control_) {
    control_.emplace();
    tokens_ = 0;
    refilled_ = now;
  }
  const Seconds so_far = std::max(now - interval_start_, kMeterInterval / 4);
  control_->OnCnp(now, std::max(last_rate_, interval_packets_ / so_far.count()));
}

uint32_t Pacer::Refill(Time now, uint32_t budget) {
  const double rate = control_->RateAt(now);
  if (rate >= Dcqcn::kLineRate) {
    control_.reset();
    return budget;
  }
  // The bucket holds two batches, to make up for a late timer.
  tokens_ = std::min(tokens_ + rate * Seconds(now - refilled_).count(), 2 * BatchAt(rate));
  refilled_ = now;
  return static_cast<uint32_t>(std::clamp<double>(tokens_, 0, budget));
}

void Pacer::OnSent(Time now, uint32_t packets) {
  if (now - interval_start_ >= kMeterInterval) {
    last_rate_ = std::exchange(interval_packets_, 0) / Seconds(now - interval_start_).count();
    interval_start_ = now;
  }
  interval_packets_ += packets;
  if (!control_) return;
  tokens_ -= packets;
  if (tokens_ >= 1) return;
  const double rate = control_->RateAt(now);
  resume_at_ = now + std::chrono::ceil<Duration>(Seconds((BatchAt(rate) - tokens_) / rate));
}

}  // namespace verbsd::roce
