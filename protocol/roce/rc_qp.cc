#include "protocol/roce/rc_qp.h"

namespace verbsd::roce {

void RcQp::OnModified(unsigned mask) {
  if (mask & IBV_QP_AV) requester_.JoinPath();
  if (mask & IBV_QP_SQ_PSN) requester_.Start(attributes().sq_psn);
  if (mask & IBV_QP_RQ_PSN) responder_.Start(attributes().rq_psn);
  if (mask & IBV_QP_MAX_DEST_RD_ATOMIC) responder_.Resize();
}

// Each half flushes before the other writes, so that a fault is laid at the right door.
void RcQp::OnPacket(Time now, const wire::Datagram& /*datagram*/, const wire::Packet& packet) {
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

void RcQp::Settle() {
  requester_.Settle();
  responder_.Flush();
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

void RcQp::OnTimer(Time now) {
  if (now >= ack_hold_.deadline()) {
    ack_hold_.OnDeadline();
    responder_.Settle();
  }
  requester_.OnTimer(now);
}

// Responses go first, but leave room for requests, so that neither starves.
uint32_t RcQp::SendPackets(Time now, uint32_t budget) {
  uint32_t sent = responder_.Transmit((budget + 1) / 2);
  if (const uint32_t requests = requester_.Transmit(now, budget - sent)) {
    // The ACK is the shorter, so in this order a link can send the two as one burst.
    if (ack_hold_.is_holding()) responder_.Settle();
    ack_hold_.OnAnswer(now);
    sent += requests;
  }
  if (sent < budget) sent += responder_.Transmit(budget - sent);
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
