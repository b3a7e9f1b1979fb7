#include <algorithm>
#include <deque>

#include "datapath/link/link.h"
#include "datapath/link/socket/udp_receiver.h"
#include "datapath/link/socket/udp_sender.h"
#include "datapath/os/log.h"
#include "protocol/roce/base/port.h"
#include "protocol/wire/icrc.h"
#include "protocol/wire/packet.h"

namespace verbsd::datapath {
namespace {

constexpr size_t kMadPacketSize =
    sizeof(wire::Bth) + sizeof(wire::Deth) + sizeof(wire::Mad) + wire::kIcrcSize;

class SocketQueue final : public LinkQueue {
 public:
  SocketQueue(int interface, bool is_first) : receiver_(interface, is_first), sender_(interface) {}

  // A GSO send with all its segments is likely to have another behind it. If that has arrived by
  // the time the first is delivered, one ACK serves both.
  bool Receive() override {
    const std::span<const UdpReceiver::Arrival> arrivals = receiver_.Receive();
    for (const UdpReceiver::Arrival& arrival : arrivals) Deliver(arrival);
    if (arrivals.size() == 1 &&
        arrivals[0].payloads.size() == UdpSender::kMaxSegments * arrivals[0].segment_size) {
      for (const UdpReceiver::Arrival& arrival : receiver_.Receive()) Deliver(arrival);
    }
    return !arrivals.empty();
  }

  roce::PacketSink& Open(const wire::Flow& flow, roce::Peer* peer) override {
    sender_.Open(flow, peer, peer != nullptr && peer->gso.holds());
    return sender_;
  }

  void Flush(bool more) override {
    const UdpSender::Outcome outcome = sender_.Flush(more);
    if (outcome.gso_segments != 0) Count(PortCounter::kGsoPkts, outcome.gso_segments);
    if (outcome.failed != 0) Count(PortCounter::kDropTxFailed, outcome.failed);
    if (outcome.unproven_peer && outcome.unproven_peer->gso.ShouldProbe(client().now())) {
      Probe(outcome.unproven_flow);
    }
  }

  bool is_drained() const override { return receiver_.is_drained(); }
  std::vector<int> wake_fds() const override { return {receiver_.fd()}; }
  uint64_t TakeOverruns() override { return receiver_.TakeOverruns(); }

  // The kernel charges a socket about twice a packet's size, and frees a quarter of it late.
  uint32_t PathWindow(uint32_t mtu) const override {
    return std::min(kPathWindow, receiver_.buffer_bytes() / 4 * 3 / (2 * mtu + 512));
  }

 private:
  // The guessed identifications are right if verbsd sent the segments.
  void Deliver(const UdpReceiver::Arrival& arrival) {
    Bytes rest = arrival.payloads;
    uint16_t index = 0;
    do {
      const size_t size = std::min(rest.size(), arrival.segment_size);
      const uint16_t first_index = index;
      boost::container::static_vector<Bytes, kBurst> payloads;
      do {
        payloads.push_back(rest.first(size));
        rest = rest.subspan(size);
        ++index;
      } while (!rest.empty() && rest.size() >= size && payloads.size() < kBurst);

      wire::HeaderBuffer headers;
      client().OnRun({{arrival.flow, wire::EmitDatagramHeaders(arrival.flow, size, headers)},
                      {payloads.data(), payloads.size()},
                      first_index});
    } while (!rest.empty());
  }

  // A probe is the link's own business, so no counter includes it.
  void Probe(const wire::Flow& flow) {
    sender_.Open(flow, nullptr, /*gso=*/true);
    for (const wire::Mad& mad : roce::GsoProof::ProbeFor(flow.destination)) {
      MutableBytes payload =
          wire::EmitPacket(roce::kMadPacket, sizeof mad, sender_.Reserve(kMadPacketSize));
      Put(payload, mad);
      sender_.Commit();
    }
    sender_.Flush(false);
  }

  UdpReceiver receiver_;
  UdpSender sender_;
};

class SocketLink final : public Link {
 public:
  SocketLink(const Netdev& netdev, unsigned workers) {
    for (unsigned i = 0; i < workers; ++i) queues_.emplace_back(netdev.index, i == 0);
    if (queues_.front().PathWindow(wire::kMaxMtu) < LinkQueue::kPathWindow) {
      Log(Severity::kInfo, netdev.name,
          ": small socket buffers limit the packets in flight. For full speed, "
          "`sysctl net.core.rmem_max=4194304 net.core.wmem_max=4194304`, or give CAP_NET_ADMIN");
    }
  }

  LinkQueue& queue(size_t worker) override { return queues_[worker]; }

 private:
  std::deque<SocketQueue> queues_;
};

}  // namespace

std::unique_ptr<Link> OpenSocketLink(const Link::Netdev& netdev, unsigned workers) {
  return std::make_unique<SocketLink>(netdev, workers);
}

}  // namespace verbsd::datapath
