#include "protocol/roce/base/queue_pair.h"

namespace verbsd::roce {

void QueuePair::Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path) {
  verbs::CheckModification(number(), type(), state(), changes, mask);
  if ((mask & IBV_QP_PATH_MTU) && verbs::MtuBytes(changes.path_mtu) > port_->active_mtu()) {
    verbs::RefuseModification(number(), "a path MTU of ", verbs::MtuBytes(changes.path_mtu),
                              " is above the port's active MTU of ", port_->active_mtu(),
                              ": ask for less, or raise the interface's MTU");
  }
  // Departure from IBTA 10.3.1.5: SQD to RTS is allowed mid-drain, since no attribute changes.
  constexpr unsigned kChangeableWhileDraining = IBV_QP_STATE | IBV_QP_CUR_STATE;
  if (attributes().sq_draining && (mask & ~kChangeableWhileDraining)) {
    verbs::RefuseModification(number(), "the send queue is still draining");
  }

  SendHeldAck();
  Apply(changes, mask);
  if (mask & IBV_QP_AV) {
    flow_ = path;
    flow_.source_qp = number();
    flow_.source_port = wire::EntropyPort(path.flow_label, number(), destination_qp());
    if (heeds_cnps()) flow_.traffic_class = wire::WithEcn(path.traffic_class, wire::Ecn::kEct0);
    if (is_reliable()) peer_ = port_->PeerAt(flow_.destination);
    established_ = false;
  }
  OnModified(mask);
}

void QueuePair::UsePort(Port& port) {
  port_ = &port;
  if (!peer_) return;
  peer_ = port.PeerAt(flow_.destination);
  OnPeerChanged();
}

void QueuePair::Receive(Time now, const wire::Envelope& envelope, const wire::Packet& packet) {
  if (const Drop drop = Admit(envelope.flow, packet)) return CountDrop(*drop, packet.count());
  if (packet.count() > 1 && !Expects(packet)) {
    for (uint32_t i = 0; i < packet.count(); ++i) Receive(now, envelope, packet.Single(i));
    return;
  }
  if (packet.service == wire::Service::kCnp) return OnCnp(now);
  // Departure from IBTA 11.6.3.1: the PSN is unchecked, as any packet shows the peer is connected.
  if (awaits_first_packet() && type() != IBV_QPT_UD) {
    established_ = true;
    owner().OnEvent(IBV_EVENT_COMM_EST);
  }
  OnPacket(now, envelope, packet);
}

// An XRC initiator takes only responses, and a target only requests.
bool QueuePair::Serves(const wire::Packet& packet) const {
  if (packet.service != service_) return packet.on_bulk_leg() && service_ == wire::Service::kRc;
  return service_ != wire::Service::kXrc || packet.has_xrceth() == (type() == IBV_QPT_XRC_RECV);
}

// A packet with the wrong service, QP state or addresses is dropped silently (IBTA 9.6).
Drop QueuePair::Admit(const wire::Flow& from, const wire::Packet& packet) const {
  if (packet.service == wire::Service::kCnp) {
    if (!heeds_cnps()) return PortCounter::kRpCnpIgnored;
  } else if (!Serves(packet)) {
    return PortCounter::kDropWrongService;
  }
  if (state() < IBV_QPS_RTR || state() == IBV_QPS_ERR) return PortCounter::kDropQpState;
  if (type() != IBV_QPT_UD &&
      (from.source != flow_.destination || from.destination != flow_.source ||
       (from.source_qp != wire::QpNumber{} && from.source_qp != destination_qp()))) {
    return PortCounter::kDropWrongPeer;
  }
  return {};
}

}  // namespace verbsd::roce
