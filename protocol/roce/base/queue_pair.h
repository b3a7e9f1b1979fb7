#pragma once

#include <bit>
#include <optional>

#include "protocol/roce/base/port.h"
#include "protocol/roce/base/time_wait.h"
#include "protocol/verbs/qp_attributes.h"
#include "protocol/verbs/queue_pair.h"
#include "protocol/wire/packet.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::roce {

// A QP of any type on RoCEv2.
class QueuePair : public verbs::QueuePair {
 public:
  // Implements ibv_modify_qp (IBTA 11.2.5.2), and refuses an invalid change. With IBV_QP_AV, `path`
  // is the address vector with its source GID resolved.
  void Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path);

  // Takes a packet or train with good ICRCs. Its payload may not be in memory until
  // EndReceiveBatch, which must follow the batch before anything else uses this QP or its address
  // space.
  void Receive(Time now, const wire::Envelope& envelope, const wire::Packet& packet);
  virtual void EndReceiveBatch() {}
  // Begins a batch with the request that a stall has kept from being executed, if any. After a
  // stall, the owner must call this before Receive.
  virtual void OnResumed(Time /*now*/) {}
  // The owner must call this before it destroys the QP.
  virtual void SendHeldAck() {}

  // Returns the state that TimeWait needs once the QP is destroyed, if any.
  virtual std::optional<TimeWait::Entry> time_wait_entry() const { return std::nullopt; }

  // Puts a wrapper in the place of the QP's port, or the port back.
  void UsePort(Port& port);

  // The requester, the responder and the bulk leg use these.
  Port& port() const { return *port_; }
  const wire::Flow& flow() const { return flow_; }
  const std::shared_ptr<Peer>& peer() const { return peer_; }  // Null for UC and UD.
  PacketWriter OpenFlow() { return OpenFlow(flow_, mtu()); }
  PacketWriter OpenFlow(const wire::Flow& flow, size_t max_payload) {
    PacketWriter writer = port_->Open(flow, peer_.get(), max_payload);
    writer.AlsoCountIn(own_counters());
    return writer;
  }
  wire::QpNumber destination_qp() const { return wire::QpNumber{attributes().dest_qp_num}; }
  uint32_t mtu() const { return verbs::MtuBytes(attributes().path_mtu); }
  // A zero-length message still takes one packet.
  uint32_t PacketsFor(uint32_t length) const {
    return length == 0 ? 1 : ((length - 1) >> std::countr_zero(mtu())) + 1;
  }
  wire::Packet NewPacket(wire::Opcode opcode, wire::Psn psn) const {
    return {.service = service_,
            .opcode = opcode,
            .destination_qp = destination_qp(),
            .psn = wire::WirePsn(psn)};
  }

 protected:
  QueuePair(const verbs::QpParts& parts, Port& port, wire::Service service)
      : verbs::QueuePair(parts), port_(&port), service_(service) {}

  // Returns whether the QP has yet to raise IBV_EVENT_COMM_EST, as its next packet will.
  bool awaits_first_packet() const { return state() == IBV_QPS_RTR && !established_; }

  // Called once the attributes in `mask` have changed.
  virtual void OnModified(unsigned mask) = 0;
  virtual void OnPacket(Time now, const wire::Envelope& envelope, const wire::Packet& packet) = 0;
  // Returns whether OnPacket can take this train whole. If not, it gets the packets one by one.
  virtual bool Expects(const wire::Packet& /*train*/) const { return false; }
  virtual void OnPeerChanged() {}
  virtual void OnCnp(Time /*now*/) {}

 private:
  bool heeds_cnps() const { return is_reliable() && port_->uses_ecn(); }
  bool Serves(const wire::Packet& packet) const;
  Drop Admit(const wire::Flow& from, const wire::Packet& packet) const;

  Port* port_;
  wire::Service service_;
  wire::Flow flow_;
  std::shared_ptr<Peer> peer_;
  bool established_ = false;
};

}  // namespace verbsd::roce
