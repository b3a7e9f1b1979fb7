#include <algorithm>
#include <deque>

#include "datapath/eal/mbuf.h"
#include "datapath/link/link.h"
#include "datapath/link/socket/gso_peers.h"
#include "datapath/link/socket/udp_receiver.h"
#include "datapath/link/socket/udp_sender.h"
#include "datapath/os/log.h"
#include "protocol/assert.h"
#include "protocol/roce/base/port.h"
#include "protocol/wire/icrc.h"
#include "protocol/wire/packet.h"

namespace verbsd::datapath {
namespace {

constexpr size_t kMadPacketSize =
    sizeof(wire::Bth) + sizeof(wire::Deth) + sizeof(wire::Mad) + wire::kIcrcSize;

// The top bits of the opcode name the service.
bool IsReliable(const wire::Datagram& datagram) {
  const auto service = static_cast<wire::Service>(datagram.udp_payload[0] >> 5);
  return service == wire::Service::kRc || service == wire::Service::kBulk;
}

class SocketQueue final : public LinkQueue {
 public:
  SocketQueue(int interface, bool is_first, GsoPeers& peers)
      : LinkQueue(Kind::kKernelUdp),
        receiver_(interface, is_first),
        sender_(interface),
        peers_(peers) {}

  bool Receive() override {
    const std::span<const UdpReceiver::Arrival> arrivals = receiver_.Receive();
    for (const UdpReceiver::Arrival& arrival : arrivals) DeliverSegments(arrival);
    return !arrivals.empty();
  }

  void Transmit(std::span<rte_mbuf*> frames) override {
    InvalidateGsoAfterLoss();
    std::optional<wire::Flow> to_probe;
    for (rte_mbuf* frame : frames) {
      const MutableBytes bytes = BytesOf(frame).subspan(sizeof(wire::EthernetHeader));
      wire::Datagram datagram;
      const Drop drop = wire::ParseDatagram(bytes, datagram);
      VERBSD_ASSERT(!drop);
      // GSO is for reliable services only, since no other would detect that it had stopped working.
      if (IsReliable(datagram) && sender_.CanExtend(datagram.flow, bytes.size())) {
        if (peers_.SupportsGso(datagram.flow.destination)) {
          sender_.Extend(bytes);
          continue;
        }
        to_probe = datagram.flow;
      }
      sender_.Begin(datagram.flow, bytes);
    }
    const UdpSender::Outcome outcome = sender_.Send();
    Free(frames);
    Count(PortCounter::kGsoPkts, outcome.gso_segments);
    Count(PortCounter::kDropTxFailed, outcome.failed);
    if (outcome.gso_failed) peers_.InvalidateAll();
    if (to_probe && peers_.ShouldProbe(to_probe->destination, client().now())) Probe(*to_probe);
  }

  bool is_drained() const override { return receiver_.is_drained(); }
  std::vector<int> wake_fds() const override { return {receiver_.fd()}; }
  uint64_t TakeOverruns() override { return receiver_.TakeOverruns(); }

  // The kernel charges a socket about twice a packet's size, and frees a quarter of it late.
  uint32_t PathWindow(uint32_t mtu) const override {
    return std::min(kPathWindow, receiver_.buffer_bytes() / 4 * 3 / (2 * mtu + 512));
  }

 private:
  // Turns each GRO segment into a frame in place. Its headers overwrite the end of the previous
  // segment, which has been delivered by then.
  void DeliverSegments(const UdpReceiver::Arrival& arrival) {
    const size_t headers = sizeof(wire::EthernetHeader) + arrival.flow.header_size();
    MutableBytes rest = arrival.payloads;
    uint16_t index = 0;
    do {
      const MutableBytes payload = rest.first(std::min(rest.size(), arrival.segment_size));
      rest = rest.subspan(payload.size());
      if (payload.size() == kMadPacketSize && ConsumeProbeReply(arrival.flow, payload)) continue;
      const MutableBytes frame(payload.data() - headers, headers + payload.size());
      MutableBytes out = frame;
      Put(out, wire::EthernetHeader{.ether_type = wire::EtherTypeOf(arrival.flow.destination)});
      // The guessed identification is right if verbsd sent this, and saves solving the ICRC for it.
      wire::EmitDatagramHeaders(arrival.flow, out, index++);
      client().OnFrame(frame, false);
    } while (!rest.empty());
  }

  bool ConsumeProbeReply(const wire::Flow& flow, Bytes udp_payload) {
    wire::Packet packet;
    return !wire::ParsePacket(udp_payload, packet) &&
           packet.destination_qp == wire::kGeneralServicesQp &&
           packet.payload.size() == sizeof(wire::Mad) &&
           peers_.ConsumeProbeReply(flow.source, Take<wire::Mad>(packet.payload));
  }

  void Probe(const wire::Flow& flow) {
    constexpr size_t kRoom = sizeof(wire::Ipv6Header) + sizeof(wire::UdpHeader) + kMadPacketSize;
    const std::array<wire::Mad, 2> mads = GsoPeers::ProbeFor(flow.destination);
    std::array<std::array<uint8_t, kRoom>, mads.size()> buffers{};
    const auto build = [&](size_t i) {
      const auto datagram = MutableBytes(buffers[i]).first(flow.header_size() + kMadPacketSize);
      wire::EmitDatagramHeaders(flow, datagram);
      MutableBytes payload = wire::EmitPacket(roce::kMadPacket, sizeof(wire::Mad),
                                              datagram.subspan(flow.header_size()));
      Put(payload, mads[i]);
      return datagram;
    };
    sender_.Begin(flow, build(0));
    sender_.Extend(build(1));
    sender_.Send();
  }

  // Lost GSO sends show as timeouts at a requester, and as duplicate READs at a responder.
  void InvalidateGsoAfterLoss() {
    const PortCounters& counters = client().counters();
    const uint64_t losses =
        counters[PortCounter::kLocalAckTimeoutErr] + counters[PortCounter::kDuplicateRequest];
    if (std::exchange(losses_, losses) != losses) peers_.InvalidateAll();
  }

  UdpReceiver receiver_;
  UdpSender sender_;
  GsoPeers& peers_;
  uint64_t losses_ = 0;
};

class SocketLink final : public Link {
 public:
  SocketLink(const Netdev& netdev, unsigned workers) {
    for (unsigned i = 0; i < workers; ++i) queues_.emplace_back(netdev.index, i == 0, peers_);
    if (queues_.front().PathWindow(wire::kMaxMtu) < LinkQueue::kPathWindow) {
      Log(Severity::kInfo, netdev.name,
          ": small socket buffers limit the packets in flight. For full speed, "
          "`sysctl net.core.rmem_max=4194304 net.core.wmem_max=4194304`, or give CAP_NET_ADMIN");
    }
  }

  LinkQueue& queue(size_t worker) override { return queues_[worker]; }

 private:
  GsoPeers peers_;
  std::deque<SocketQueue> queues_;
};

}  // namespace

std::unique_ptr<Link> OpenSocketLink(const Link::Netdev& netdev, unsigned workers) {
  return std::make_unique<SocketLink>(netdev, workers);
}

}  // namespace verbsd::datapath
