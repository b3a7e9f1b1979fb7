#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "protocol/assert.h"
#include "protocol/bytes.h"
#include "protocol/roce/peer/peer.h"
#include "protocol/verbs/qp_counters.h"
#include "protocol/wire/cm_mad.h"
#include "protocol/wire/icrc.h"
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

// Takes the UDP payloads of one flow, and sees to their IP and UDP headers and their ICRCs. It
// never refuses a packet: one that it cannot send is lost, as on a wire.
class PacketSink {
 public:
  virtual ~PacketSink() = default;

  // Returns space for a payload, and discards any reservation that was not committed.
  virtual MutableBytes Reserve(size_t size) = 0;
  virtual void Commit() = 0;
  // Sends the packet with a wrong ICRC. Where it would have no ICRC, it is simply lost.
  virtual void CommitCorrupted() {}
};

// Builds consecutive packets of one flow, in the buffers from which the link sends them.
class PacketWriter {
 public:
  PacketWriter(PacketSink& sink, const wire::Flow& flow, PortCounters& counters)
      : sink_(sink), counters_(counters), header_size_(flow.header_size()) {}

  void AlsoCountIn(verbs::QpCounters& own) { own_counters_ = &own; }

  // `fill` writes the payload, or returns false to cancel the packet.
  bool Send(const wire::Packet& packet, size_t payload_size, auto fill) {
    const size_t size = wire::PacketSize(packet, payload_size);
    if (!fill(wire::EmitPacket(packet, payload_size, sink_.Reserve(size)))) return false;
    sink_.Commit();
    Count(1, size);
    return true;
  }

  void Send(const wire::Packet& packet, Bytes payload = {}) {
    Send(packet, payload.size(), [&](MutableBytes out) {
      std::ranges::copy(payload, out.begin());
      return true;
    });
  }

  // Sends a train of `count` packets, and returns how many were not cancelled. Their headers are
  // copies of the first's, which with any filler must fit kMaxTrainHeaders.
  uint32_t SendTrain(const wire::Packet& leader, uint32_t count, size_t payload_size, auto fill) {
    constexpr size_t kMaxTrainHeaders = 32;
    const size_t size = wire::PacketSize(leader, payload_size);
    const size_t offset = size - payload_size - wire::kIcrcSize;
    VERBSD_ASSERT(payload_size % 4 == 0 && offset <= kMaxTrainHeaders && size >= kMaxTrainHeaders);
    std::array<uint8_t, 2 * wire::kMaxOverhead> headers{};
    wire::EmitPacket(leader, 0, headers);
    uint32_t sent = 0;
    for (; sent < count; ++sent) {
      const MutableBytes space = sink_.Reserve(size);
      std::memcpy(space.data(), headers.data(), kMaxTrainHeaders);
      wire::AdvanceInTrain(space, sent);
      if (!fill(space.subspan(offset, payload_size))) break;
      sink_.Commit();
    }
    Count(sent, size);
    return sent;
  }

 private:
  void Count(uint32_t packets, size_t size) {
    counters_.Add(PortCounter::kSentPkts, packets);
    counters_.Add(PortCounter::kSentBytes, packets * (header_size_ + size));
    if (own_counters_ == nullptr) return;
    own_counters_->Add(PortCounter::kSentPkts, packets);
    own_counters_->Add(PortCounter::kSentBytes, packets * (header_size_ + size));
  }

  PacketSink& sink_;
  PortCounters& counters_;
  verbs::QpCounters* own_counters_ = nullptr;
  size_t header_size_;
};

// A QP's output.
class Port {
 public:
  virtual ~Port() = default;

  // Chooses the route for packets whose payloads have up to `max_payload` bytes. The writer lasts
  // until the next call, or the end of the QP's turn. Only RC gives its `peer`, which allows GSO,
  // since no other service would detect that GSO had stopped working.
  virtual PacketWriter Open(const wire::Flow& flow, Peer* peer, size_t max_payload) = 0;

  bool Send(const wire::Flow& flow, const wire::Packet& packet, size_t payload_size, auto fill) {
    return Open(flow, nullptr, payload_size).Send(packet, payload_size, fill);
  }

  void Send(const wire::Flow& flow, const wire::Packet& packet, Bytes payload = {}) {
    Open(flow, nullptr, payload.size()).Send(packet, payload);
  }

  void SendMad(const wire::Flow& flow, const wire::Mad& mad) {
    Send(flow, kMadPacket, AsBytes(mad));
  }

  void SendCnp(wire::Flow flow, wire::QpNumber qp) {
    flow.traffic_class = wire::WithEcn(flow.traffic_class, wire::Ecn::kNotEct);
    Send(flow, {.service = wire::Service::kCnp, .opcode = wire::kCnpOpcode, .destination_qp = qp},
         std::array<uint8_t, wire::kCnpReservedBytes>{});
  }

  // Only a QP that is being modified calls this, so no two workers' ports do at once.
  virtual std::shared_ptr<Peer> PeerAt(const wire::IpAddress& host) = 0;
  // Which worker's side of the port this is.
  virtual size_t worker() const { return 0; }
  // The packets that the port can queue, from all hosts together.
  virtual uint32_t queue_capacity() const = 0;

  // Returns null if QPs to that host may not use the bulk leg.
  virtual bulk::Pool* BulkPoolFor(const wire::IpAddress& /*host*/) { return nullptr; }

  // Whether RC packets are sent ECN-capable, and CNPs lower their rate.
  virtual bool uses_ecn() const { return false; }

  // Whether the link sends a run of packets faster if they all have one size.
  virtual bool prefers_equal_sizes() const { return false; }

  // The largest payload, in bytes.
  virtual uint32_t active_mtu() const = 0;
};

}  // namespace verbsd::roce
