#include "protocol/roce/rc_qp.h"

#include <algorithm>

#include "protocol/roce/segmenter.h"

namespace verbsd::roce {

void RcQp::OnModified(unsigned mask) {
  if (mask & IBV_QP_AV) {
    path_.Connect();
    owner().Wake();  // Responses may have been waiting for the old path.
  }
  if (mask & IBV_QP_SQ_PSN) requester_.Start(wire::Psn(attributes().sq_psn));
  if (mask & IBV_QP_RQ_PSN) responder_.Start(wire::Psn(attributes().rq_psn));
  if (mask & IBV_QP_MAX_DEST_RD_ATOMIC) responder_.ResizeResources();
}

bool RcQp::Expects(const wire::Packet& train) const {
  if (train.on_bulk_leg() && (leg_receiver() == nullptr || !leg_receiver()->Expects(train))) {
    return false;
  }
  return train.is(wire::kResponse) ? requester_.Expects(train) : responder_.Expects(train);
}

void RcQp::OnPacket(Time now, const wire::Envelope& envelope, const wire::Packet& packet) {
  batch_time_ = now;
  NoteArrival(now, packet);
  if (wire::EcnOf(envelope.flow.traffic_class) == wire::Ecn::kCe && packet.is(wire::kHasPayload) &&
      !packet.is(wire::kBulkControl)) {
    OnCongestionMark(now, packet.count());
  }
  if (!packet.on_bulk_leg()) return OnStandardPacket(now, packet);
  if (const Drop drop = path_.OnLegPacket(now, packet)) return CountDrop(*drop);
  OnLegPacket(now, packet);
}

// An old ACK is no sign of life, since it may come from a QP that is gone: see TimeWait.
void RcQp::NoteArrival(Time now, const wire::Packet& packet) {
  const bool is_status = packet.opcode == wire::Opcode::kBulkStatus;
  const wire::Psn unacked = requester_.unacked_psn();
  if (!is_status && !packet.is(wire::kResponse)) {
    heard_at_ = now;
  } else if (is_status || wire::RestorePsn(packet.psn, unacked) >= unacked) {
    answered_at_ = now;
  }
}

// READs are executed in order (IBTA 10.8.3.3). A standard response may be that of a retry, and so
// newer than the responses to later READs that the leg holds.
void RcQp::OnStandardPacket(Time now, const wire::Packet& packet) {
  if (packet.is(wire::kResponse) && packet.opcode != wire::Opcode::kAcknowledge &&
      packet.psn == wire::WirePsn(requester_.unacked_psn()) && leg_receiver() != nullptr) {
    leg_receiver()->DiscardHeldResponses();
  }
  Deliver(now, packet);
}

void RcQp::Deliver(Time now, const wire::Packet& packet) {
  FlushOtherHalf(packet);
  if (state() == IBV_QPS_ERR) return;
  if (packet.is(wire::kResponse)) return requester_.OnResponse(now, packet);
  const wire::Psn expected = responder_.expected_psn();
  responder_.OnRequest(packet);
  if (responder_.expected_psn() != expected) {
    batch_requests_ += packet.count();
  } else if (packet.is_atomic_request() && is_stalled()) {
    stalled_atomic_ = std::make_unique<wire::Packet>(packet);
  } else {
    ack_hold_.OnNoReply();  // The peer is probing, or has lost something.
    if (wire::RestorePsn(packet.psn, expected) < expected) OnRepeat(now);
  }
}

// Repeats that come together may all have left before our answer did, so they count as one.
[[gnu::noinline]] void RcQp::OnRepeat(Time now) {
  constexpr Duration kTimeToAnswer = std::chrono::milliseconds(10);
  constexpr uint32_t kSuspiciousRepeats = 5;
  if (repeats_.expected != responder_.expected_psn()) repeats_ = {responder_.expected_psn()};
  if (now - repeats_.at < kTimeToAnswer) return;
  repeats_.at = now;
  if (++repeats_.count == kSuspiciousRepeats) owner().OnPeerRepeating();
}

// The requester and the responder each flush before the other writes, so that a memory fault is
// charged to the right one. The flush can fail the QP.
void RcQp::FlushOtherHalf(const wire::Packet& packet) {
  if (packet.is(wire::kResponse)) return responder_.Flush();
  requester_.EndReceiveBatch();
}

// Departure from IBTA 9.1: the bulk leg accepts packets out of order and retransmits selectively,
// because go-back-N is slow on a lossy network. Deliver still sees them in the order sent.
void RcQp::OnLegPacket(Time now, const wire::Packet& packet) {
  switch (packet.opcode) {
    case wire::Opcode::kBulkOffer:
      return leg_receiver()->OnOffer();
    case wire::Opcode::kBulkStatus:
      responder_.Flush();
      return requester_.OnPeerExecuted(now, packet.psn);
    case wire::Opcode::kBulkResync:
      OnRepeat(now);
      leg_receiver()->OnResync(packet);
      return DeliverHeld(now);
    default:
      return OnLegData(now, packet);
  }
}

void RcQp::OnLegData(Time now, const wire::Packet& packet) {
  using enum bulk::Receiver::Arrival;
  const bulk::Receiver::Arrival arrival = leg_receiver()->OnData(now, packet);
  const bool response = packet.is(wire::kResponse);
  if (response && arrival != kDiscarded) requester_.RestartAckTimer(now);
  if (arrival == kInOrder) {
    Deliver(now, packet);
    DeliverHeld(now);
  } else if (arrival == kOutOfOrder) {
    FlushOtherHalf(packet);
    if (state() == IBV_QPS_ERR) return;
    leg_receiver()->Hold(
        packet, response ? requester_.PlaceOutOfOrder(packet) : responder_.PlaceOutOfOrder(packet));
  }
}

void RcQp::DeliverHeld(Time now) {
  while (leg_receiver() != nullptr && stalled_atomic_ == nullptr) {
    const bulk::Pool::BufferPtr held = leg_receiver()->Release();
    if (held == nullptr) return;
    Deliver(now, held->packet);
  }
}

void RcQp::OnResumed(Time now) {
  if (stalled_atomic_ == nullptr) return;
  Deliver(now, *std::exchange(stalled_atomic_, nullptr));
  DeliverHeld(now);
}

void RcQp::OnCongestionMark(Time now, uint32_t packets) {
  Count(PortCounter::kNpEcnMarkedRocePackets, packets);
  if (now < next_cnp_) return;
  next_cnp_ = now + Dcqcn::kCnpInterval;
  cnp_due_ = true;
}

void RcQp::OnCnp(Time now) {
  Count(PortCounter::kRpCnpHandled);
  path_.OnCnp(now);
}

void RcQp::EndReceiveBatch() {
  requester_.EndReceiveBatch();
  responder_.Flush();
  if (std::exchange(cnp_due_, false)) {
    port().SendCnp(flow(), destination_qp());
    Count(PortCounter::kNpCnpSent);
  }
  if (bulk::Receiver* receiver = leg_receiver(); receiver != nullptr && receiver->status_due()) {
    receiver->SendStatus(batch_time_, responder_.expected_psn());
  }
  const uint32_t requests = std::exchange(batch_requests_, 0);
  // A second message shows that the peer does not wait for a reply, so its ACK is not held either.
  if (requests == 1 && requester_.idle() && responder_.only_ack_pending() &&
      !ack_hold_.is_holding()) {
    ack_hold_.OnSingleMessage(batch_time_);
  } else if (requests != 0) {
    ack_hold_.Release();
  }
  if (!ack_hold_.is_holding()) responder_.EndReceiveBatch();
}

void RcQp::SendHeldAck() {
  if (ack_hold_.is_holding()) responder_.EndReceiveBatch();
  ack_hold_.Release();
}

void RcQp::WithholdAcks() { responder_.WithholdAcks(); }

void RcQp::BypassSharedWindow(uint32_t packets) {
  if (state() == IBV_QPS_RTS) path_.BypassSharedWindow(packets);
}

void RcQp::OnSuspended() { path_.ReleaseSharedWindow(); }

Time RcQp::deadline() const {
  return std::min({requester_.deadline(), ack_hold_.deadline(), path_.deadline()});
}

void RcQp::OnTimer(Time now) {
  if (now >= ack_hold_.deadline()) {
    ack_hold_.OnNoReply();
    responder_.EndReceiveBatch();
  }
  requester_.OnTimer(now);
  if (path_.OnTimer(now)) requester_.Probe();
}

// Responses and requests alternate in going first, so that neither starves under a small budget.
uint32_t RcQp::SendPackets(Time now, uint32_t budget) {
  budget = path_.BeginTurn(now, budget);
  const bool was_responding = responder_.responding();
  responses_first_ = was_responding && !responses_first_;
  uint32_t sent = Repair(budget);
  if (responses_first_) sent += responder_.Transmit(budget - sent);
  if (sent < budget) sent += SendRequests(now, budget - sent);
  if (sent < budget) sent += responder_.Transmit(budget - sent);
  path_.EndTurn(sent);

  // READ requests seldom ask for a status, so one is sent when the last has been answered.
  bulk::Receiver* receiver = leg_receiver();
  if (was_responding && !responder_.responding() && receiver != nullptr && receiver->has_echo()) {
    receiver->SendStatus(now, responder_.expected_psn());
  }
  return sent;
}

uint32_t RcQp::Repair(uint32_t budget) {
  return path_.Repair(budget, [this](const bulk::Sender::LostRange& lost) {
    const Allowance allowance{lost.count, path_.leg().sender()};
    lost.responses ? responder_.Retransmit(lost, allowance)
                   : requester_.Retransmit(lost, allowance);
  });
}

// An ACK is shorter than the reply, so a link that prefers equal sizes would send the two apart. A
// status acknowledges as well as an ACK does, and can be made as long as the reply.
void RcQp::AcknowledgeBeforeReply(Time now, size_t reply_size) {
  constexpr size_t kLongestWorthPadding = 256;
  if (responder_.only_ack_pending() && port().prefers_equal_sizes() &&
      reply_size <= kLongestWorthPadding) {
    if (bulk::Receiver* receiver = leg_receiver()) {
      receiver->SendStatus(now, responder_.expected_psn(), reply_size);
      return responder_.CancelAck();
    }
    path_.leg().Offer(now);
  }
  responder_.EndReceiveBatch();
}

uint32_t RcQp::SendRequests(Time now, uint32_t budget) {
  // The peer's program expects its send to complete before the receive of the reply does.
  const verbs::SendRequest* reply = ack_hold_.is_holding() ? requester_.NextRequest() : nullptr;
  if (reply != nullptr && reply->consumes_receive()) {
    AcknowledgeBeforeReply(now, SizeAsOnePacket(*reply));
  }
  const uint32_t sent = requester_.Transmit(now, budget);
  if (sent == 0) return 0;
  // The ACK is shorter than the reply, so in this order a link can send both as one burst.
  if (ack_hold_.is_holding()) responder_.EndReceiveBatch();
  ack_hold_.OnReply(now);
  return sent;
}

// A direct transfer moves no PSN. It also waits until the peer has our ACKs, because the peer's
// program expects its send to complete before the receive of the reply does.
RcQp::Pairing RcQp::PairWith(const verbs::QueuePair& peer) {
  if (peer.type() != IBV_QPT_RC) return Pairing::kApart;
  const auto& other = static_cast<const RcQp&>(peer);
  if ((other.state() != IBV_QPS_RTR && other.state() != IBV_QPS_RTS) ||
      other.destination_qp() != number() || other.flow().destination != flow().source ||
      other.flow().source != flow().destination || other.mtu() != mtu()) {
    return Pairing::kApart;
  }
  SendHeldAck();
  const bool in_step = !other.awaits_first_packet() &&
                       other.responder_.is_ready_for(requester_.next_psn()) &&
                       (other.requester_.idle() || wire::WirePsn(other.requester_.unacked_psn()) ==
                                                       wire::WirePsn(responder_.expected_psn()));
  return in_step ? Pairing::kInStep : Pairing::kOutOfStep;
}

bool RcQp::MayAsk(const verbs::QueuePair& peer, unsigned access) const {
  return (peer.attributes().qp_access_flags & access) != 0 &&
         (access == IBV_ACCESS_REMOTE_WRITE || peer.attributes().max_dest_rd_atomic != 0);
}

void RcQp::Abandon() {
  SendHeldAck();
  stalled_atomic_.reset();
  path_.Close();
  responder_.Stop();
  requester_.Stop([this](const verbs::SendRequest& request) { FlushSend(request); });
}

ibv_qp_attr RcQp::Query() const {
  ibv_qp_attr current = attributes();
  if (state() >= IBV_QPS_RTR) current.rq_psn = wire::WirePsn(responder_.expected_psn());
  if (state() >= IBV_QPS_RTS) current.sq_psn = wire::WirePsn(requester_.next_psn());
  return current;
}

// What came early in the wait may have been sent before the trouble began.
verbs::Observation RcQp::Observe(Time now) {
  std::optional<Evidence> evidence = requester_.DescribeWait(now);
  if (evidence) {
    const Time late = evidence->since + (now - evidence->since) / 3;
    evidence->hears_peer = heard_at_ > late;
    evidence->is_answered = answered_at_ > late;
  }
  return {wire::WirePsn(requester_.unacked_psn()), evidence};
}

std::optional<TimeWait::Entry> RcQp::time_wait_entry() const {
  const auto ack = responder_.LastAck();
  if (state() < IBV_QPS_RTR || !ack) return std::nullopt;
  return TimeWait::Entry{flow(), *ack};
}

}  // namespace verbsd::roce
