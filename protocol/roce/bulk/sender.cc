#include "protocol/roce/bulk/sender.h"

#include <algorithm>

#include "protocol/assert.h"

namespace verbsd::roce::bulk {
namespace {

// After so many, it is for RC to try again or to fail.
constexpr uint8_t kMostProbes = 12;

// However little the peer grants, the leg moves.
constexpr uint32_t kLeastGrant = 2;

}  // namespace

Sender::Sender(QueuePair& qp, const std::shared_ptr<Peer>& peer)
    : qp_(qp), granted_(peer->window), share_({peer, &peer->window}, qp.owner()) {}

// Sending.

uint32_t Sender::Repair(Time now, uint32_t budget, absl::FunctionRef<void(const Run&)> resend) {
  now_ = now;
  if (idle()) heard_ = now;
  uint32_t resent = 0;
  for (size_t index = 0; lost_ > 0 && resent < budget && in_flight_ < limit_.total(); ++index) {
    if (sent_[index].fate != Fate::kLost) continue;
    repairing_ = index;
    room_ = std::min({lost_, budget - resent, limit_.total() - in_flight_});
    resend(RunAt(index, room_));
    if (repairing_ == index) SetFate(sent_[index], Fate::kGivenUp);
    resent += static_cast<uint32_t>(std::exchange(repairing_, SIZE_MAX) - index);
  }
  if (resent > 0) qp_.Count(PortCounter::kBulkRetransmittedPkts, resent);
  if (!idle() && sent_.front().fate == Fate::kGivenUp && unechoed_.count == 0) SendResync();
  return resent;
}

Sender::Run Sender::RunAt(size_t index, uint32_t most) const {
  Run run{sent_[index].response, sent_[index].psn, 1};
  for (; run.count < most && index + run.count < sent_.size(); ++run.count) {
    const Sent& sent = sent_[index + run.count];
    if (sent.fate != Fate::kLost || sent.response != run.responses ||
        sent.psn != wire::WirePsn(wire::Psn(run.psn) + run.count)) {
      break;
    }
  }
  return run;
}

uint32_t Sender::Room() {
  if (stalled_ || in_flight_ >= limit_.total() || next() >= ungranted_) return 0;
  UpdateShare();
  const uint32_t path = limit_.on_path();
  room_ = std::min({limit_.total() - in_flight_, static_cast<uint32_t>(ungranted_ - next()),
                    in_flight_ < path ? path - in_flight_ : share_.Request()});
  return room_;
}

void Sender::Label(wire::Packet& packet) {
  VERBSD_ASSERT(room_ > 0);
  packet.service = wire::Service::kBulk;
  if (repairing_ == SIZE_MAX) {
    packet.beth = {0, wire::WirePsn(next())};
    if (sent_.full()) sent_.set_capacity(std::max<size_t>(2 * sent_.size(), 16));
    sent_.push_back({Stamp(), packet.psn, packet.is(wire::kResponse)});
    ++in_flight_;
    qp_.Count(PortCounter::kBulkSentPkts);
  } else {
    Sent& sent = sent_[repairing_];
    VERBSD_ASSERT(sent.fate == Fate::kLost);
    packet.beth = {++sent.attempt, wire::WirePsn(oldest_ + static_cast<int64_t>(repairing_++))};
    sent.time = Stamp();
    SetFate(sent, Fate::kInFlight);
  }
  // It must hear back before it runs out of room, and when it has.
  packet.ack_request |= --room_ == 0 || ++unasked_ >= limit_.queued() / 3;
  if (packet.ack_request) unasked_ = 0;
}

void Sender::EndTurn() {
  UpdateShare();
  share_.EndTurn();
}

void Sender::UpdateShare() {
  share_.Hold(stalled_ ? 0 : in_flight_ - std::min(in_flight_, limit_.on_path()));
}

void Sender::SetFate(Sent& sent, Fate fate) {
  in_flight_ += (fate == Fate::kInFlight) - (sent.fate == Fate::kInFlight);
  lost_ += (fate == Fate::kLost) - (sent.fate == Fate::kLost);
  sent.fate = fate;
}

// Hearing back.

void Sender::OnStatus(Time now, const wire::Packet& status) {
  const wire::Seth& seth = status.seth;
  const wire::Psn expected = wire::RestorePsn(seth.expected, oldest_);
  // Either it is old, or the peer is behind us, which the next probe mends.
  if (expected < oldest_) return;
  now_ = heard_ = now;
  probes_ = 0;
  stalled_ = false;
  if (expected > next()) {
    // The peer is ahead of us, and took all that we sent for duplicates.
    qp_.Count(PortCounter::kBulkResyncs);
    sent_.clear();
    in_flight_ = lost_ = 0;
    oldest_ = expected;
  }
  ungranted_ = expected + std::max<uint32_t>(seth.span, kLeastGrant);
  granted_.Resize(std::max<uint32_t>(seth.window, kLeastGrant));
  reorder_.OnDuplicates(now, seth.duplicates, round_trip_.smoothed());

  const Time echoed = TakeEcho(status);
  Acknowledge(static_cast<size_t>(expected - oldest_), status.payload, echoed);
  FindLosses();
  UpdateShare();
  qp_.owner().Wake();
}

// The packet that the status names was sent no sooner than this, which is zero if it is not known.
Time Sender::TakeEcho(const wire::Packet& status) {
  const wire::Beth& beth = status.beth;
  const auto timed = [this](Time sent) {
    round_trip_.Add(std::max(now_ - sent, Duration::zero()));
    return sent;
  };
  if (status.seth.echo == wire::Seth::Echo::kResync) {
    // On a path that has grown long, a newer one may always have left before an echo comes.
    const auto age = static_cast<uint8_t>(resyncs_ - beth.attempt);
    if (age >= unechoed_.count) return {};
    if (age != 0) return unechoed_.first_sent;
    return timed(std::exchange(unechoed_, {}).last_sent);
  }
  const auto index = static_cast<size_t>(wire::RestorePsn(beth.bsn, oldest_) - oldest_);
  if (status.seth.echo != wire::Seth::Echo::kData || index >= sent_.size()) return {};
  const Sent& sent = sent_[index];
  return sent.attempt == beth.attempt && sent.fate != Fate::kArrived ? timed(sent.time) : Time{};
}

// The first `count` have arrived, and those after them that are in `map`.
void Sender::Acknowledge(size_t count, Bytes map, Time echoed) {
  const Time newest_before = newest_arrived_;
  newest_arrived_ = std::max(newest_arrived_, echoed);
  uint32_t arrived = 0;
  const auto acknowledge = [&](Sent& sent) {
    if (sent.fate == Fate::kArrived || sent.fate == Fate::kGivenUp) return;
    SetFate(sent, Fate::kArrived);
    ++arrived;
    if (sent.attempt != 0) return;  // Only an echo tells which copy it was.
    if (sent.time < newest_before) reorder_.OnOvertaken(newest_before - sent.time);
    newest_arrived_ = std::max(newest_arrived_, sent.time);
  };
  std::for_each_n(sent_.begin(), count, acknowledge);
  sent_.erase_begin(count);
  oldest_ += static_cast<int64_t>(count);
  for (size_t i = 0; i < std::min(8 * map.size(), sent_.size()); ++i) {
    if ((map[i / 8] >> i % 8) & 1) acknowledge(sent_[i]);
  }
  if (newest_arrived_ >= unechoed_.first_sent) unechoed_ = {};
  limit_.OnArrived(now_, arrived, granted_.capacity(), round_trip_);
}

void Sender::FindLosses() {
  VERBSD_ASSERT(in_flight_ == std::ranges::count(sent_, Fate::kInFlight, &Sent::fate));
  const Time overdue = newest_arrived_ - reorder_.width();
  for (Sent& sent : sent_) {
    if (sent.time > overdue && sent.attempt == 0) return;  // All that follow are later still.
    if (sent.time > overdue || sent.fate != Fate::kInFlight) continue;
    SetFate(sent, Fate::kLost);
    limit_.OnLost();
    reorder_.OnLost();
    round_trip_.OnLoss();
  }
}

// Silence.

Time Sender::deadline() const {
  if (idle() || probes_ == kMostProbes) return kNever;
  return last_stamp_ + round_trip_.ShortProbeWait(probes_) + reorder_.width();
}

// The probe carries no data, so it costs little if the peer was only slow. Its echo shows all that
// was lost before it.
void Sender::OnDeadline(Time now) {
  now_ = now;
  ++probes_;
  qp_.Count(PortCounter::kBulkProbes);
  SendResync();
  if (now - heard_ < round_trip_.StallTime()) return;
  stalled_ = true;
  UpdateShare();
  qp_.owner().Wake();
}

// Names the first packet that is worth waiting for.
void Sender::SendResync() {
  const auto first = std::ranges::find_if(sent_, [](const Sent& sent) {
    return sent.fate == Fate::kInFlight || sent.fate == Fate::kLost;
  });
  wire::Packet resync = qp_.NewPacket(wire::Opcode::kBulkResync, {});
  resync.service = wire::Service::kBulk;
  resync.beth = {++resyncs_, wire::WirePsn(oldest_ + (first - sent_.begin()))};
  unechoed_.last_sent = Stamp();
  if (unechoed_.count++ == 0) unechoed_.first_sent = unechoed_.last_sent;
  qp_.port().Send(qp_.path(), resync);
}

}  // namespace verbsd::roce::bulk
