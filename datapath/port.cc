#include "datapath/port.h"

#include <algorithm>

#include "datapath/mbuf.h"
#include "datapath/worker.h"
#include "protocol/wire/icrc.h"

namespace verbsd::datapath {

std::optional<wire::Flow> PortState::FlowTo(const abi::AddressVector& to) const {
  if (to.source_gid_index >= gids.size()) return std::nullopt;
  wire::Flow flow{.source = gids[to.source_gid_index],
                  .destination = {to.destination_gid},
                  .flow_label = to.flow_label,
                  .traffic_class = to.traffic_class,
                  .hop_limit = to.hop_limit};
  if (flow.source.is_unspecified() || flow.source.is_v4() != flow.destination.is_v4()) {
    return std::nullopt;
  }
  // Linux overrides the hop limit, so programs that set 0 or 1 still expect to cross routers.
  if (flow.hop_limit <= (flow.destination.is_multicast() ? 0 : 1))
    flow.hop_limit = wire::kDefaultHopLimit;
  return flow;
}

Port::~Port() { rte_pktmbuf_free(building_); }

void Port::SetState(PortState state) {
  state_ = std::move(state);
  addresses_ = {state_.gids.begin(), state_.gids.end()};
  addresses_.erase(wire::IpAddress{});
}

void Port::SetLink(LinkQueue* link) {
  Flush();
  link_ = link;
  if (link != nullptr) worker_.WakeOn(link->wake_fd());
}

std::shared_ptr<roce::PathWindow> Port::WindowTo(const wire::IpAddress& host) {
  if (auto window = windows_[host].lock()) return window;
  // Swept when the table is about to grow, so that the cost is spread out.
  if (windows_.size() * 4 > windows_.capacity() * 3) {
    absl::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
  }
  const auto share = static_cast<uint32_t>(kPathWindow / worker_.team_size());
  auto window = std::make_shared<roce::PathWindow>(std::max(share, 2 * roce::PathWindow::kGrant));
  windows_[host] = window;
  return window;
}

// Sending.

MutableBytes Port::Reserve(const wire::Flow& flow, size_t size) {
  if (building_ == nullptr) building_ = rte_pktmbuf_alloc(worker_.pool());
  if (building_ == nullptr) return MutableBytes(nowhere_).first(size);
  building_->pkt_len = building_->data_len = static_cast<uint16_t>(flow.header_size() + size);
  return BytesOf(building_).last(size);
}

void Port::Commit(const wire::Flow& flow, uint32_t destination_qp) {
  rte_mbuf* packet = std::exchange(building_, nullptr);
  if (packet == nullptr) return counters_.Add(PortCounter::kDropNoBuffer);
  wire::EmitDatagramHeaders(flow, BytesOf(packet));
  counters_.Add(PortCounter::kSentPkts);
  counters_.Add(PortCounter::kSentBytes, packet->data_len);

  if (flow.destination.is_multicast()) {
    if (groups_.contains(flow.destination)) worker_.ForwardToAll(*this, packet);
  } else if (Port* local = Owns(flow.destination) ? this : worker_.PortOwning(flow.destination)) {
    counters_.Add(PortCounter::kLocalPkts);
    return worker_.Forward(*local, destination_qp, packet);
  }
  SendOnLink(flow.destination, packet);
}

void Port::SendOnLink(const wire::IpAddress& destination, rte_mbuf* packet) {
  if (link_ == nullptr && destination.is_multicast()) return rte_pktmbuf_free(packet);
  if (link_ == nullptr) return Discard(packet, PortCounter::kDropNoNeighbour);
  // The interface's MTU can shrink under a QP, and the kernel would drop these without a word.
  if (packet->data_len > state_.active_mtu + wire::kMaxOverhead) {
    return Discard(packet, PortCounter::kDropTxFailed);
  }
  wire::SealIcrc(BytesOf(packet));
  rte_pktmbuf_prepend(packet, sizeof(wire::EthernetHeader));
  MutableBytes frame = BytesOf(packet);
  Put(frame, wire::EthernetHeader{.source = state_.mac,
                                  .ether_type = destination.is_v4() ? wire::EthernetHeader::kIpv4
                                                                    : wire::EthernetHeader::kIpv6});

  if (const wire::MacAddress* known = neighbours_.Find(destination)) return Enqueue(packet, *known);
  if (const auto implied = wire::ImpliedMac(destination)) return Enqueue(packet, *implied);
  if (!neighbours_.Park(destination, packet)) Discard(packet, PortCounter::kDropNoNeighbour);
  worker_.CallControl();
}

void Port::SetNeighbour(const wire::IpAddress& destination,
                        const std::optional<wire::MacAddress>& mac) {
  for (rte_mbuf* frame : neighbours_.Answer(destination, mac)) {
    if (mac) {
      Enqueue(frame, *mac);
    } else {
      Discard(frame, PortCounter::kDropNoNeighbour);
    }
  }
}

void Port::Enqueue(rte_mbuf* frame, const wire::MacAddress& next_hop) {
  std::ranges::copy(next_hop, BytesOf(frame).begin());
  if (outgoing_.size() == kBurst) Flush();
  outgoing_.push_back(frame);
}

void Port::Flush() {
  if (outgoing_.empty()) return;
  const std::span<rte_mbuf*> frames(outgoing_.data(), outgoing_.size());
  const size_t sent = link_ != nullptr && state_.up ? link_->Transmit(frames) : 0;
  for (rte_mbuf* frame : frames.subspan(sent)) Discard(frame, PortCounter::kDropTxFailed);
  outgoing_.clear();
}

void Port::Discard(rte_mbuf* packet, PortCounter reason) {
  counters_.Add(reason);
  rte_pktmbuf_free(packet);
}

// Receiving.

bool Port::Poll() {
  if (link_ == nullptr) return false;
  std::array<rte_mbuf*, kBurst> frames;
  const size_t count = link_->Receive(frames);
  for (rte_mbuf* frame : std::span(frames).first(count)) {
    wire::Datagram datagram;
    wire::Packet packet;
    if (const Drop drop = Check(frame, datagram, packet)) {
      Discard(frame, *drop);
    } else if (datagram.flow.destination.is_multicast()) {
      worker_.ForwardToAll(*this, frame);
      rte_pktmbuf_free(frame);
    } else if (worker_.Serves(packet.destination_qp)) {
      worker_.Deliver(*this, datagram, packet);
      rte_pktmbuf_free(frame);
    } else {
      worker_.Forward(*this, packet.destination_qp, frame);
    }
  }
  return count != 0;
}

// Leaves the buffer starting at the IP header.
Drop Port::Check(rte_mbuf* frame, wire::Datagram& datagram, wire::Packet& packet) const {
  if (rte_pktmbuf_adj(frame, sizeof(wire::EthernetHeader)) == nullptr) {
    return PortCounter::kDropTruncated;
  }
  if (const Drop drop = wire::ParseDatagram(BytesOf(frame), datagram)) return drop;
  if (!Owns(datagram.flow.destination) && !groups_.contains(datagram.flow.destination)) {
    return PortCounter::kDropForeignAddress;
  }
  // Our own addresses never come from the wire.
  if (Owns(datagram.flow.source)) return PortCounter::kDropWrongPeer;
  if (const Drop drop = wire::ParsePacket(datagram.udp_payload, packet)) return drop;
  if (!wire::VerifyIcrc(datagram.whole)) return PortCounter::kDropBadIcrc;
  return {};
}

}  // namespace verbsd::datapath
