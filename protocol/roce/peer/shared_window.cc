#include "protocol/roce/peer/shared_window.h"

#include <algorithm>

#include "protocol/assert.h"

namespace verbsd::roce {

SharedWindow::Share::Share(SharedWindow& window, size_t worker, verbs::QueuePair& qp)
    : window_(window),
      lane_(window.lanes_[worker]),
      qp_(qp),
      device_key_(&qp.domain().keys),
      device_(lane_.devices[device_key_]) {
  ++device_.shares;
}

SharedWindow::Share::~Share() {
  unlink();
  if (device_.waiting.empty()) device_.unlink();
  if (--device_.shares == 0) lane_.devices.erase(device_key_);
  window_.Charge(lane_, -static_cast<int32_t>(held_ + granted_));
  window_.GrantTurns(lane_);
}

uint32_t SharedWindow::Share::TopUp(uint32_t wanted) {
  if (lane_.waiting.empty()) granted_ += window_.Take(lane_, wanted - granted_, false);
  if (granted_ > 0 || is_linked()) return granted_;
  device_.waiting.push_back(*this);
  if (!device_.is_linked()) lane_.waiting.push_back(device_);
  if (!std::exchange(lane_.contends, true)) ++window_.contenders_;
  return 0;
}

void SharedWindow::Share::Overdraw(uint32_t packets) {
  window_.Charge(lane_, static_cast<int32_t>(packets));
  granted_ += packets;
}

void SharedWindow::Share::Hold(uint32_t packets) {
  const uint32_t from_grant = packets > held_ ? std::min(packets - held_, granted_) : 0;
  const auto change = static_cast<int32_t>(packets - held_ - from_grant);
  granted_ -= from_grant;
  held_ = packets;
  if (change != 0) window_.Charge(lane_, change);
  if (change < 0) window_.GrantTurns(lane_);
}

void SharedWindow::Share::EndTurn() {
  if (granted_ == 0) return;
  window_.Charge(lane_, -static_cast<int32_t>(std::exchange(granted_, 0)));
  window_.GrantTurns(lane_);
}

SharedWindow::~SharedWindow() { VERBSD_ASSERT(taken_ == 0 && contenders_ == 0); }

// Takes up to `wanted` packets. With `whole_turn` it takes none rather than a few.
uint32_t SharedWindow::Take(Lane& lane, uint32_t wanted, bool whole_turn) {
  const uint32_t rivals = contenders_.load(std::memory_order_relaxed) - lane.contends;
  const auto whole = static_cast<int32_t>(capacity());
  const int32_t part = rivals == 0 ? whole : std::max(whole / static_cast<int32_t>(rivals + 1), 1);
  const int32_t most = std::min(static_cast<int32_t>(wanted), part);
  int32_t taken = taken_.load(std::memory_order_relaxed);
  int32_t packets = 0;
  do {
    packets = std::min({most, whole - taken, part - lane.taken});
    if (lane.taken == 0) {
      packets = std::max(packets, std::min<int32_t>(most, kOverdraft));
    } else if (packets < (whole_turn ? most : 1)) {
      return 0;
    }
  } while (!taken_.compare_exchange_weak(taken, taken + packets, std::memory_order_relaxed));
  lane.taken += packets;
  return packets;
}

void SharedWindow::Charge(Lane& lane, int32_t packets) {
  lane.taken += packets;
  taken_.fetch_add(packets, std::memory_order_relaxed);
  VERBSD_ASSERT(lane.taken >= 0);
}

void SharedWindow::GrantTurns(Lane& lane) {
  if (!lane.contends) return;
  while (!lane.waiting.empty()) {
    const uint32_t packets = Take(lane, kTurn, true);
    if (packets == 0) return;
    Device& device = lane.waiting.front();
    Share& share = device.waiting.front();
    lane.waiting.pop_front();
    device.waiting.pop_front();
    if (!device.waiting.empty()) lane.waiting.push_back(device);
    share.granted_ += packets;
    share.qp_.owner().Wake();
  }
  lane.contends = false;
  --contenders_;
}

}  // namespace verbsd::roce
