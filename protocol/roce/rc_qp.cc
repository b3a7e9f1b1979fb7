#include "protocol/roce/rc_qp.h"

#include <algorithm>

namespace verbsd::roce {

void RcQp::OnModified(unsigned mask) {
  if (mask & IBV_QP_AV) {
    requester_.JoinPath();
    leg_.JoinPath();
    pacer_ = {};
    owner().Wake();  // Responses may have been waiting for either.
  }
  if (mask & IBV_QP_SQ_PSN) requester_.Start(wire::Psn(attributes().sq_psn));
  if (mask & IBV_QP_RQ_PSN) responder_.Start(wire::Psn(attributes().rq_psn));
  if (mask & IBV_QP_MAX_DEST_RD_ATOMIC) responder_.Resize();
}

void RcQp::OnPacket(Time now, const wire::Datagram& datagram, const wire::Packet& packet) {
  run_time_ = now;
  if (wire::EcnOf(datagram.flow.traffic_class) == wire::Ecn::kCe && packet.is(wire::kHasPayload) &&
      !packet.is(wire::kBulkControl)) {
    OnCongestionMark(now);
  }
  if (!packet.on_bulk_leg()) return Deliver(now, packet);
  if (const Drop drop = leg_.Admit(packet)) return Count(*drop);
  OnLegPacket(now, packet);
}

void RcQp::Deliver(Time now, const wire::Packet& packet) {
  FlushOtherHalf(packet);
  if (state() == IBV_QPS_ERR) return;
  if (packet.is(wire::kResponse)) return requester_.OnResponse(now, packet);
  const wire::Psn expected = responder_.expected_psn();
  responder_.OnRequest(packet);
  if (responder_.expected_psn() != expected) {
    ++run_requests_;
  } else {
    ack_hold_.GiveUp();  // The peer is probing, or has lost something.
  }
}

// Each half flushes before the other writes, so that a fault is laid at the right door. That can
// fail the QP.
void RcQp::FlushOtherHalf(const wire::Packet& packet) {
  if (packet.is(wire::kResponse)) return responder_.Flush();
  requester_.EndReceiveBatch();
}

void RcQp::OnLegPacket(Time now, const wire::Packet& packet) {
  switch (packet.opcode) {
    case wire::Opcode::kBulkOffer:
      return leg_.receiver()->OnOffer();
    case wire::Opcode::kBulkStatus:
      leg_.sender()->OnStatus(now, packet);
      responder_.Flush();
      return requester_.OnCarriedOut(now, packet.psn);
    case wire::Opcode::kBulkResync:
      leg_.receiver()->OnResync(packet);
      return DeliverHeld(now);
    default:
      return OnLegData(now, packet);
  }
}

void RcQp::OnLegData(Time now, const wire::Packet& packet) {
  using enum bulk::Receiver::Arrival;
  const bulk::Receiver::Arrival arrival = leg_.receiver()->OnData(now, packet);
  const bool response = packet.is(wire::kResponse);
  if (response && arrival != kUseless) requester_.PutOffTimeout(now);
  if (arrival == kNext) {
    Deliver(now, packet);
    DeliverHeld(now);
  } else if (arrival == kEarly) {
    FlushOtherHalf(packet);
    if (state() == IBV_QPS_ERR) return;
    leg_.receiver()->Hold(packet,
                          response ? requester_.PlaceEarly(packet) : responder_.PlaceEarly(packet));
  }
}

void RcQp::DeliverHeld(Time now) {
  while (bulk::Receiver* receiver = leg_.receiver()) {
    const bulk::Pool::Held held = receiver->Release();
    if (held == nullptr) return;
    Deliver(now, held->packet);
  }
}

void RcQp::OnCongestionMark(Time now) {
  Count(PortCounter::kNpEcnMarkedRocePackets);
  if (now < next_cnp_) return;
  next_cnp_ = now + Dcqcn::kCnpInterval;
  cnp_due_ = true;
}

void RcQp::OnCnp(Time now) {
  Count(PortCounter::kRpCnpHandled);
  pacer_.OnCnp(now);
}

void RcQp::EndReceiveBatch() {
  requester_.EndReceiveBatch();
  responder_.Flush();
  if (std::exchange(cnp_due_, false)) {
    port().SendCnp(path(), destination_qp());
    Count(PortCounter::kNpCnpSent);
  }
  if (bulk::Receiver* receiver = leg_.receiver(); receiver != nullptr && receiver->status_due()) {
    receiver->SendStatus(run_time_, responder_.expected_psn());
  }
  const uint32_t requests = std::exchange(run_requests_, 0);
  if (requests == 1 && requester_.idle() && responder_.owes_only_an_ack()) {
    ack_hold_.OnLoneMessage(run_time_);
  } else if (requests != 0) {
    ack_hold_.Release();
  }
  if (!ack_hold_.is_holding()) responder_.EndReceiveBatch();
}

void RcQp::SendHeldAck() {
  if (ack_hold_.is_holding()) responder_.EndReceiveBatch();
  ack_hold_.Release();
}

void RcQp::JumpQueue(uint32_t packets) {
  if (state() != IBV_QPS_RTS) return;
  requester_.JumpQueue(packets);
  if (bulk::Sender* sender = leg_.sender()) sender->JumpQueue(packets);
}

Time RcQp::deadline() const {
  return std::min(
      {requester_.deadline(), ack_hold_.deadline(), pacer_.deadline(), leg_.deadline()});
}

void RcQp::OnTimer(Time now) {
  if (now >= pacer_.deadline()) {
    pacer_.OnDeadline();
    owner().Wake();
  }
  if (now >= ack_hold_.deadline()) {
    ack_hold_.GiveUp();
    responder_.EndReceiveBatch();
  }
  requester_.OnTimer(now);
  leg_.OnTimer(now);
}

// Responses and requests take turns to go first, so that neither starves, however little the pacer
// or the leg allows.
uint32_t RcQp::SendPackets(Time now, uint32_t budget) {
  budget = pacer_.Allow(now, budget);
  const bool was_responding = responder_.responding();
  responses_lead_ = was_responding && !responses_lead_;
  uint32_t sent = RepairLeg(now, budget);
  if (responses_lead_) sent += responder_.Transmit(budget - sent);
  if (sent < budget) sent += SendRequests(now, budget - sent);
  if (sent < budget) sent += responder_.Transmit(budget - sent);
  pacer_.OnSent(now, sent);
  EndLegTurn(now, was_responding && !responder_.responding());
  return sent;
}

uint32_t RcQp::RepairLeg(Time now, uint32_t budget) {
  if (leg_.sender() == nullptr) return 0;
  return leg_.sender()->Repair(now, budget, [this](const bulk::Sender::Run& lost) {
    if (lost.responses) return responder_.Resend(lost);
    requester_.Resend(lost);
  });
}

// READ requests seldom ask for a status, so they get one when the last has been answered.
void RcQp::EndLegTurn(Time now, bool answered_all) {
  if (leg_.sender() == nullptr) return;
  leg_.sender()->EndTurn();
  if (answered_all && leg_.receiver()->has_news()) {
    leg_.receiver()->SendStatus(now, responder_.expected_psn());
  }
}

uint32_t RcQp::SendRequests(Time now, uint32_t budget) {
  // Programs count on a send's completion coming before its answer's.
  if (ack_hold_.is_holding() && requester_.NextTakesReceive()) responder_.EndReceiveBatch();
  const uint32_t sent = requester_.Transmit(now, budget);
  if (sent == 0) return 0;
  // The ACK is the shorter, so in this order a link can send the two as one burst.
  if (ack_hold_.is_holding()) responder_.EndReceiveBatch();
  ack_hold_.OnAnswer(now);
  return sent;
}

void RcQp::Abandon() {
  SendHeldAck();
  leg_.Close();
  responder_.Stop();
  requester_.Stop([this](const verbs::SendRequest& request) { FlushSend(request); });
}

ibv_qp_attr RcQp::Query() const {
  ibv_qp_attr current = attributes();
  if (state() >= IBV_QPS_RTR) current.rq_psn = wire::WirePsn(responder_.expected_psn());
  if (state() >= IBV_QPS_RTS) current.sq_psn = wire::WirePsn(requester_.next_psn());
  return current;
}

std::optional<TimeWait::Entry> RcQp::remains() const {
  const auto ack = responder_.LastAck();
  if (state() < IBV_QPS_RTR || !ack) return std::nullopt;
  return TimeWait::Entry{path(), *ack};
}

}  // namespace verbsd::roce
