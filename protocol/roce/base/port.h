#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "protocol/bytes.h"
#include "protocol/roce/congestion/path_window.h"
#include "protocol/wire/cm_mad.h"
#include "protocol/wire/packet.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::roce {

namespace bulk {
class Pool;
}

// The headers of a management datagram.
inline constexpr wire::Packet kMadPacket{
    .service = wire::Service::kUd,
    .opcode = wire::Opcode::kSendOnly,
    .destination_qp = wire::kGeneralServicesQp,
    .deth = {.qkey = wire::kGeneralServicesQkey, .source_qp = wire::kGeneralServicesQp}};

// A QP's output. The port adds the IP and UDP headers and the ICRC, which depend on the link. It
// never refuses a packet: one that it cannot send is lost, as on a wire.
class Port {
 public:
  virtual ~Port() = default;

  // Builds a packet in place. `fill` writes the payload, or returns false to cancel the packet.
  bool Send(const wire::Flow& flow, const wire::Packet& packet, size_t payload_size, auto fill) {
    const MutableBytes space = Reserve(flow, wire::PacketSize(packet, payload_size));
    if (!fill(wire::EmitPacket(packet, payload_size, space))) return false;
    Commit(flow, packet.destination_qp);
    return true;
  }

  void Send(const wire::Flow& flow, const wire::Packet& packet, Bytes payload = {}) {
    Send(flow, packet, payload.size(), [&](MutableBytes out) {
      std::ranges::copy(payload, out.begin());
      return true;
    });
  }

  void SendMad(const wire::Flow& flow, const wire::Mad& mad) {
    Send(flow, kMadPacket, AsBytes(mad));
  }

  void SendCnp(wire::Flow flow, wire::QpNumber qp) {
    flow.traffic_class = wire::WithEcn(flow.traffic_class, wire::Ecn::kNotEct);
    Send(flow, {.service = wire::Service::kCnp, .opcode = wire::kCnpOpcode, .destination_qp = qp},
         std::array<uint8_t, wire::kCnpReservedBytes>{});
  }

  // The window that all of this port's QPs to that host share.
  virtual std::shared_ptr<PathWindow> WindowTo(const wire::IpAddress& host) = 0;

  // Returns null if QPs to that host may not use the bulk leg.
  virtual bulk::Pool* BulkPoolFor(const wire::IpAddress& /*host*/) { return nullptr; }

  // Whether RC packets are sent ECN-capable, and CNPs lower their rate.
  virtual bool uses_ecn() const { return false; }

  // The largest payload, in bytes.
  virtual uint32_t active_mtu() const = 0;

 protected:
  // Reserves space for a UDP payload, and discards any reservation that was not committed.
  virtual MutableBytes Reserve(const wire::Flow& flow, size_t size) = 0;
  virtual void Commit(const wire::Flow& flow, wire::QpNumber destination_qp) = 0;
};

}  // namespace verbsd::roce
