#include "datapath/net/port.h"

#include <netinet/in.h>
#include <rte_tcp.h>

#include <algorithm>

#include "datapath/eal/mbuf.h"
#include "datapath/worker/worker.h"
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
  addresses_ = state_.gids;
  std::erase(addresses_, wire::IpAddress{});
}

void Port::SetLink(LinkQueue* link) {
  Flush();
  link_ = link;
  if (link == nullptr) return;
  link->Attach(*this);
  for (const int fd : link->wake_fds()) worker_.WakeOn(fd);
}

std::shared_ptr<roce::PathWindow> Port::WindowTo(const wire::IpAddress& host) {
  if (auto window = windows_[host].lock()) return window;
  // Swept when the table is about to grow, so that the cost is spread out.
  if (windows_.size() * 4 > windows_.capacity() * 3) {
    absl::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
  }
  const bool wired = link_ != nullptr && !Owns(host);
  const uint32_t whole = wired ? link_->PathWindow(state_.active_mtu) : LinkQueue::kPathWindow;
  const auto share = static_cast<uint32_t>(whole / worker_.team_size());
  auto window = std::make_shared<roce::PathWindow>(std::max(share, 2 * roce::PathWindow::kGrant));
  windows_[host] = window;
  return window;
}

// Packets that stay in the daemon cross no network that could lose them.
roce::bulk::Pool* Port::BulkPoolFor(const wire::IpAddress& host) {
  const bool local = Owns(host) || worker_.PortOwning(host) != nullptr;
  return state_.bulk_leg && !local ? &bulk_pool_ : nullptr;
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
  worker_.tap().OnSent(index_, BytesOf(packet));

  if (flow.destination.is_multicast()) {
    if (groups_.contains(flow.destination)) worker_.ForwardToAll(*this, packet);
  } else if (Port* local = Owns(flow.destination) ? this : worker_.PortOwning(flow.destination)) {
    counters_.Add(PortCounter::kLocalPkts);
    return worker_.Forward(*local, flow.source_qp, destination_qp, packet);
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
  if (link_->kernel() != LinkQueue::Kernel::kCarrier) wire::SealIcrc(BytesOf(packet));
  SendToNextHop(destination, packet);
}

void Port::SendTcp(const wire::IpAddress& destination, rte_mbuf* datagram) {
  if (link_ == nullptr) return Discard(datagram, PortCounter::kDropNoNeighbour);
  const bool v4 = destination.is_v4();
  datagram->l2_len = sizeof(wire::EthernetHeader);
  datagram->l3_len = v4 ? sizeof(wire::Ipv4Header) : sizeof(wire::Ipv6Header);
  Bytes checksum = BytesOf(datagram).subspan(datagram->l3_len + offsetof(rte_tcp_hdr, cksum));
  if (Take<uint16_t>(checksum) == 0) {
    datagram->ol_flags = RTE_MBUF_F_TX_TCP_CKSUM | (v4 ? RTE_MBUF_F_TX_IPV4 : RTE_MBUF_F_TX_IPV6);
  }
  SendToNextHop(destination, datagram);
}

void Port::SendToNextHop(const wire::IpAddress& destination, rte_mbuf* datagram) {
  rte_pktmbuf_prepend(datagram, sizeof(wire::EthernetHeader));
  MutableBytes frame = BytesOf(datagram);
  Put(frame,
      wire::EthernetHeader{.source = state_.mac, .ether_type = wire::EtherTypeOf(destination)});

  if (link_->kernel() == LinkQueue::Kernel::kCarrier) return AddToBurst(datagram, {});
  if (const wire::MacAddress* known = neighbours_.Find(destination))
    return AddToBurst(datagram, *known);
  if (const auto implied = wire::ImpliedMac(destination)) return AddToBurst(datagram, *implied);
  // Hosts that never answer must leave most of the buffers to those that do.
  const size_t share = worker_.pool()->size / worker_.team_size() / worker_.port_count() / 3;
  if (!neighbours_.Park(destination, datagram, share)) {
    Discard(datagram, PortCounter::kDropNoNeighbour);
  }
  worker_.CallControl();
}

void Port::SetNeighbour(const wire::IpAddress& destination,
                        const std::optional<wire::MacAddress>& mac) {
  for (rte_mbuf* frame : neighbours_.Answer(destination, mac)) {
    if (mac) {
      AddToBurst(frame, *mac);
    } else {
      Discard(frame, PortCounter::kDropNoNeighbour);
    }
  }
}

void Port::AddToBurst(rte_mbuf* frame, const wire::MacAddress& next_hop) {
  std::ranges::copy(next_hop, BytesOf(frame).begin());
  if (outgoing_.size() == kBurst) SendBurst();
  outgoing_.push_back(frame);
}

void Port::Flush() {
  if (tcp_ != nullptr) tcp_->Transmit();
  SendBurst();
}

void Port::SendBurst() {
  if (outgoing_.empty()) return;
  if (link_ != nullptr && state_.up) {
    link_->Transmit({outgoing_.data(), outgoing_.size()});
  } else {
    for (rte_mbuf* frame : outgoing_) Discard(frame, PortCounter::kDropTxFailed);
  }
  outgoing_.clear();
}

void Port::Discard(rte_mbuf* packet, PortCounter reason) {
  counters_.Add(reason);
  rte_pktmbuf_free(packet);
}

// Receiving.

Time Port::now() const { return worker_.now(); }

void Port::OnFrame(Bytes frame, bool summed) {
  const Bytes ip = wire::IpDatagramOf(frame);
  wire::Datagram datagram;
  Drop drop = wire::ParseDatagram(ip, datagram);
  if (drop && link_->kernel() == LinkQueue::Kernel::kBehind) return PassOn(frame, summed);
  wire::Packet packet;
  if (!drop) drop = Check(datagram, packet);
  if (!drop) return Dispatch(datagram, packet);
  counters_.Add(*drop);
  worker_.tap().OnDropped(index_, ip);
}

Drop Port::Check(const wire::Datagram& datagram, wire::Packet& packet) const {
  if (!Owns(datagram.flow.destination) && !groups_.contains(datagram.flow.destination)) {
    return PortCounter::kDropForeignAddress;
  }
  if (datagram.flow.source.is_multicast() || datagram.flow.source.is_unspecified()) {
    return PortCounter::kDropBadIpHeader;
  }
  // Our own addresses never come from the wire.
  if (Owns(datagram.flow.source) || worker_.PortOwning(datagram.flow.source) != nullptr) {
    return PortCounter::kDropWrongPeer;
  }
  if (const Drop drop = wire::ParsePacket(datagram.udp_payload, packet)) return drop;
  const bool guessed = link_->kernel() == LinkQueue::Kernel::kCarrier;
  if (guessed ? wire::VerifyIcrcOfAnyIdentification(datagram.whole)
              : wire::VerifyIcrc(datagram.whole)) {
    return {};
  }
  // A GSO probe that nothing has cut in two. See link/gso_peers.h.
  const bool two_mads = packet.destination_qp == wire::kGeneralServicesQp &&
                        packet.payload.size() > 2 * sizeof(wire::Mad);
  return two_mads ? PortCounter::kDropUncutProbe : PortCounter::kDropBadIcrc;
}

void Port::Dispatch(const wire::Datagram& datagram, const wire::Packet& packet) {
  const bool multicast = datagram.flow.destination.is_multicast();
  if (!multicast && worker_.Serves(packet.destination_qp)) {
    return worker_.Deliver(*this, datagram, packet);
  }
  rte_mbuf* copy = CopyToBuffer(worker_.pool(), datagram.whole);
  if (copy == nullptr) return counters_.Add(PortCounter::kDropNoBuffer);
  if (!multicast) return worker_.Forward(*this, 0, packet.destination_qp, copy);
  worker_.ForwardToAll(*this, copy);
  rte_pktmbuf_free(copy);
}

void Port::PassOn(Bytes frame, bool summed) {
  wire::Datagram datagram;
  const bool taken = tcp_ != nullptr &&
                     !wire::ParseIp(wire::IpDatagramOf(frame), IPPROTO_TCP, datagram) &&
                     tcp_->OnSegment(datagram, summed);
  if (!taken) link_->PassToKernel(frame);
}

}  // namespace verbsd::datapath
