#include "protocol/roce/rc_qp.h"

#include <algorithm>

namespace verbsd::roce {

void RcQp::OnModified(unsigned mask) {
  if (mask & IBV_QP_AV) {
    requester_.JoinPath();
    pacer_ = {};
  }
  if (mask & IBV_QP_SQ_PSN) requester_.Start(attributes().sq_psn);
  if (mask & IBV_QP_RQ_PSN) responder_.Start(attributes().rq_psn);
  if (mask & IBV_QP_MAX_DEST_RD_ATOMIC) responder_.Resize();
}

// Each half flushes before the other writes, so that a fault is laid at the right door.
void RcQp::OnPacket(Time now, const wire::Datagram& datagram, const wire::Packet& packet) {
  if (wire::EcnOf(datagram.flow.traffic_class) == wire::Ecn::kCe && packet.is(wire::kHasPayload)) {
    OnCongestionMark(now);
  }
  if (packet.is(wire::kResponse)) {
    responder_.Flush();
    requester_.OnResponse(now, packet);
  } else {
    ++run_requests_;
    run_time_ = now;
    requester_.Settle();
    if (state() != IBV_QPS_ERR) responder_.OnRequest(packet);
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

void RcQp::Settle() {
  requester_.Settle();
  responder_.Flush();
  if (std::exchange(cnp_due_, false)) {
    port().SendCnp(path(), attributes().dest_qp_num);
    Count(PortCounter::kNpCnpSent);
  }
  const uint32_t requests = std::exchange(run_requests_, 0);
  if (requests == 1 && requester_.idle() && responder_.owes_only_an_ack()) {
    ack_hold_.OnLoneMessage(run_time_);
  } else if (requests != 0) {
    ack_hold_.Release();
  }
  if (!ack_hold_.is_holding()) responder_.Settle();
}

void RcQp::SendHeldAck() {
  if (ack_hold_.is_holding()) responder_.Settle();
  ack_hold_.Release();
}

Time RcQp::deadline() const {
  return std::min({requester_.deadline(), ack_hold_.deadline(), pacer_.deadline()});
}

void RcQp::OnTimer(Time now) {
  if (now >= pacer_.deadline()) {
    pacer_.OnDeadline();
    owner().Wake();
  }
  if (now >= ack_hold_.deadline()) {
    ack_hold_.OnDeadline();
    responder_.Settle();
  }
  requester_.OnTimer(now);
}

// Responses go first, but leave room for requests, so that neither starves. They take turns at
// an odd packet, which may be all that the pacer allows.
uint32_t RcQp::SendPackets(Time now, uint32_t budget) {
  budget = pacer_.Allow(now, budget);
  responses_lead_ = !responses_lead_;
  uint32_t sent = responder_.Transmit((budget + responses_lead_) / 2);
  sent += SendRequests(now, budget - sent);
  if (sent < budget) sent += responder_.Transmit(budget - sent);
  pacer_.OnSent(now, sent);
  return sent;
}

uint32_t RcQp::SendRequests(Time now, uint32_t budget) {
  const uint32_t sent = requester_.Transmit(now, budget);
  if (sent == 0) return 0;
  // The ACK is the shorter, so in this order a link can send the two as one burst.
  if (ack_hold_.is_holding()) responder_.Settle();
  ack_hold_.OnAnswer(now);
  return sent;
}

void RcQp::Abandon() {
  SendHeldAck();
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
