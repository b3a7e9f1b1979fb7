#include "protocol/roce/bulk/sender.h"

#include <algorithm>

#include "protocol/assert.h"
#include "protocol/wire/icrc.h"

namespace verbsd::roce::bulk {
namespace {

// A smaller span is raised to this, so that the leg always makes progress.
constexpr uint32_t kMinSpan = 2;

}  // namespace

// Sending.

uint32_t Sender::RetransmitLost(Time now, uint32_t quota, Retransmit retransmit) {
  now_ = now;
  uint32_t resent = 0;
  for (size_t index = 0; lost_ > 0 && resent < quota; ++index) {
    if (sent_[index].state != State::kLost) continue;
    retransmit_index_ = index;
    quota_ = std::min(lost_, quota - resent);
    retransmit(LostRangeAt(index, quota_));
    if (retransmit_index_ == index) SetState(sent_[index], State::kAbandoned);
    resent += static_cast<uint32_t>(std::exchange(retransmit_index_, SIZE_MAX) - index);
  }
  if (resent > 0) qp_.Count(PortCounter::kBulkRetransmittedPkts, resent);
  // A peer that expects a packet which it has reported has since discarded it.
  if (!idle() && !sent_.front().may_yet_arrive() && unechoed_.count == 0) SendResync(now);
  return resent;
}

Sender::LostRange Sender::LostRangeAt(size_t index, uint32_t limit) const {
  LostRange range{sent_[index].response, sent_[index].psn, 1,
                  oldest_ + static_cast<int64_t>(index)};
  for (; range.count < limit && index + range.count < sent_.size(); ++range.count) {
    const Sent& sent = sent_[index + range.count];
    if (sent.state != State::kLost || sent.response != range.responses ||
        sent.psn != wire::WirePsn(wire::Psn(range.psn) + range.count)) {
      break;
    }
  }
  return range;
}

// A status is requested three times a window, and when the quota runs out.
void Sender::Permit(uint32_t quota, uint32_t window) {
  quota_ = quota;
  ack_interval_ = window / 3;
}

uint32_t Sender::Encapsulate(wire::Packet& packet, size_t payload_size, uint32_t count) {
  VERBSD_ASSERT(quota_ > 0);
  packet.service = wire::Service::kBulk;
  packet.filler = 0;
  if (equalises_sizes_) packet.filler = FillerFor(packet, payload_size);

  const uint32_t until_request =
      std::min(quota_, ack_interval_ - std::min(ack_interval_, since_ack_request_));
  packet.ack_request |= until_request <= 1;
  const bool is_new = retransmit_index_ == SIZE_MAX;
  count = is_new && !packet.ack_request ? std::min(count, until_request - 1) : 1;
  quota_ -= count;
  since_ack_request_ = packet.ack_request ? 0 : since_ack_request_ + count;

  if (is_new) {
    packet.beth = {0, wire::WirePsn(next())};
    if (sent_.reserve() < count) {
      sent_.set_capacity(std::max<size_t>(2 * (sent_.size() + count), 16));
    }
    for (uint32_t i = 0; i < count; ++i) {
      sent_.push_back(
          {NextTimestamp(), (packet.psn + i) & wire::kPsnMask, packet.is(wire::kResponse)});
    }
    in_flight_ += count;
    qp_.Count(PortCounter::kBulkSentPkts, count);
  } else {
    Sent& sent = sent_[retransmit_index_];
    VERBSD_ASSERT(sent.state == State::kLost);
    packet.beth = {++sent.attempt,
                   wire::WirePsn(oldest_ + static_cast<int64_t>(retransmit_index_++))};
    sent.time = NextTimestamp();
    SetState(sent, State::kInFlight);
  }
  return count;
}

// One of them may have asked for a status, so the next packet does. A retransmission keeps its BSN,
// and is found lost again.
void Sender::TakeBack(uint32_t count) {
  if (retransmit_index_ != SIZE_MAX) return;
  sent_.erase_end(count);
  in_flight_ -= count;
  since_ack_request_ = std::max(in_flight_, ack_interval_);
}

// The common size is that of a full WRITE First. Filler wastes bandwidth, so it is kept short.
uint8_t Sender::FillerFor(const wire::Packet& packet, size_t payload_size) const {
  constexpr size_t kOverhead =
      sizeof(wire::Bth) + sizeof(wire::Beth) + sizeof(wire::Reth) + wire::kIcrcSize;
  const size_t words = (qp_.mtu() + kOverhead - wire::PacketSize(packet, payload_size)) / 4;
  return words < qp_.mtu() / 32 ? static_cast<uint8_t>(words) : 0;
}

void Sender::SetState(Sent& sent, State state) {
  in_flight_ += (state == State::kInFlight) - (sent.state == State::kInFlight);
  lost_ += (state == State::kLost) - (sent.state == State::kLost);
  sent.state = state;
}

// Receiving statuses.

std::optional<Sender::Report> Sender::OnStatus(Time now, const wire::Packet& status,
                                               RoundTrip& round_trip) {
  const wire::Seth& seth = status.seth;
  const wire::Psn expected = wire::RestorePsn(seth.expected, oldest_);
  // Either the status is stale, or the peer is behind, which the next resync corrects.
  if (expected < oldest_) return std::nullopt;
  now_ = now;
  Report report;
  if (expected > next()) {
    // The peer's BSN is ahead of ours, so it has discarded all our packets as duplicates.
    qp_.Count(PortCounter::kBulkResyncs);
    Acknowledge(sent_.size(), {}, {}, report);
    oldest_ = expected;
  }
  span_end_ = expected + std::max<uint32_t>(seth.span, kMinSpan);
  reorder_.OnDuplicates(now, seth.duplicates, round_trip.smoothed());

  const Time echoed = TakeEcho(status, round_trip);
  Acknowledge(static_cast<size_t>(expected - oldest_), status.payload, echoed, report);
  FindLosses(report);
  return report;
}

// Samples the RTT. Returns a lower bound on when the echoed packet was sent, or zero if unknown.
Time Sender::TakeEcho(const wire::Packet& status, RoundTrip& round_trip) {
  const wire::Beth& beth = status.beth;
  const auto timed = [&](Time sent) {
    round_trip.Add(std::max(now_ - sent, Duration::zero()));
    return sent;
  };
  if (status.seth.echo == wire::Seth::Echo::kResync) {
    // If the RTT has grown, every echo may be for an older resync, so those must count too.
    const auto age = static_cast<uint8_t>(resyncs_ - beth.attempt);
    if (age >= unechoed_.count) return {};
    if (age != 0) return unechoed_.first_sent;
    return timed(std::exchange(unechoed_, {}).last_sent);
  }
  const auto index = static_cast<size_t>(wire::RestorePsn(beth.bsn, oldest_) - oldest_);
  if (status.seth.echo != wire::Seth::Echo::kData || index >= sent_.size()) return {};
  const Sent& sent = sent_[index];
  return sent.attempt == beth.attempt && sent.state != State::kArrived ? timed(sent.time) : Time{};
}

// Marks the first `count` packets as arrived, and those after them that are set in `bitmap`.
void Sender::Acknowledge(size_t count, Bytes bitmap, Time echoed, Report& report) {
  const Time newest_before = newest_arrived_;
  newest_arrived_ = std::max(newest_arrived_, echoed);
  const auto acknowledge = [&](Sent& sent) {
    if (!sent.may_yet_arrive()) return;
    SetState(sent, State::kArrived);
    ++report.arrived;
    if (sent.attempt != 0) return;  // Only an echo tells which transmission arrived.
    if (sent.time < newest_before) reorder_.OnReordered(newest_before - sent.time);
    newest_arrived_ = std::max(newest_arrived_, sent.time);
  };
  std::for_each_n(sent_.begin(), count, [&](Sent& sent) {
    acknowledge(sent);
    if (!sent.response) report.delivered_psn = sent.psn;
  });
  sent_.erase_begin(count);
  oldest_ += static_cast<int64_t>(count);
  for (size_t i = 0; i < std::min(8 * bitmap.size(), sent_.size()); ++i) {
    if ((bitmap[i / 8] >> i % 8) & 1) acknowledge(sent_[i]);
  }
  if (newest_arrived_ >= unechoed_.first_sent) unechoed_ = {};
}

void Sender::FindLosses(Report& report) {
  VERBSD_ASSERT(in_flight_ == std::ranges::count(sent_, State::kInFlight, &Sent::state));
  const Time overdue = newest_arrived_ - reorder_.width();
  for (Sent& sent : sent_) {
    if (sent.time > overdue && sent.attempt == 0) return;  // The rest were sent later.
    if (sent.time > overdue || sent.state != State::kInFlight) continue;
    SetState(sent, State::kLost);
    reorder_.OnLost();
    ++report.lost;
    report.newest_lost = std::max(report.newest_lost, sent.time);
    report.most_attempts = std::max(report.most_attempts, sent.attempt);
  }
}

// A resync carries the first BSN that has neither arrived nor been abandoned.
void Sender::SendResync(Time now) {
  now_ = now;
  const auto first = std::ranges::find_if(sent_, &Sent::may_yet_arrive);
  wire::Packet resync = qp_.NewPacket(wire::Opcode::kBulkResync, {});
  resync.service = wire::Service::kBulk;
  resync.beth = {++resyncs_, wire::WirePsn(oldest_ + (first - sent_.begin()))};
  unechoed_.last_sent = NextTimestamp();
  if (unechoed_.count++ == 0) unechoed_.first_sent = unechoed_.last_sent;
  qp_.OpenFlow().Send(resync);
}

}  // namespace verbsd::roce::bulk
