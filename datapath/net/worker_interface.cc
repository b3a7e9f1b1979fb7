#include "datapath/net/worker_interface.h"

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

std::optional<wire::Flow> InterfaceState::FlowTo(const abi::AddressVector& to) const {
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
  if (flow.hop_limit <= (flow.destination.is_multicast() ? 0 : 1)) {
    flow.hop_limit = wire::kDefaultHopLimit;
  }
  return flow;
}

WorkerInterface::WorkerInterface(InterfaceSet& set, NeighbourCache::Requests& neighbour_requests)
    : set_(set), neighbours_(neighbour_requests) {
  set.interfaces_.push_back(*this);
}

void WorkerInterface::SetState(const InterfaceState& state) {
  state_ = state;
  addresses_ = state.gids;
  std::erase(addresses_, wire::IpAddress{});
}

void WorkerInterface::SetLink(LinkQueue* link) {
  SendBurst();
  link_watches_.clear();
  link_ = link;
  if (link == nullptr) return;
  link->Attach(*this);
  for (const int fd : link->wake_fds()) {
    link_watches_.emplace_back(set_.loop_, fd, EPOLLIN | EPOLLET,
                               [this] { link_signalled_ = true; });
  }
}

void WorkerInterface::Send(const wire::IpAddress& destination, rte_mbuf* datagram) {
  if (link_ == nullptr) return Discard(datagram, PortCounter::kDropNoNeighbour);
  rte_pktmbuf_prepend(datagram, sizeof(wire::EthernetHeader));
  MutableBytes frame = BytesOf(datagram);
  Put(frame,
      wire::EthernetHeader{.source = state_.mac, .ether_type = wire::EtherTypeOf(destination)});

  if (link_->kind() == LinkQueue::Kind::kKernelUdp) return AddToBurst(datagram, {});
  if (const auto* known = neighbours_.Find(destination)) return AddToBurst(datagram, *known);
  if (const auto implied = wire::ImpliedMac(destination)) return AddToBurst(datagram, *implied);
  // Frames for hosts that never answer may take only a third of the worker's buffers.
  const size_t limit = set_.buffers_ / 3 / set_.interfaces_.size();
  if (!neighbours_.TryQueue(destination, datagram, limit)) {
    Discard(datagram, PortCounter::kDropNoNeighbour);
  }
}

void WorkerInterface::SetNeighbour(const wire::IpAddress& destination,
                                   const std::optional<wire::MacAddress>& mac) {
  for (rte_mbuf* frame : neighbours_.Update(destination, mac)) {
    if (mac) {
      AddToBurst(frame, *mac);
    } else {
      Discard(frame, PortCounter::kDropNoNeighbour);
    }
  }
}

void WorkerInterface::AddToBurst(rte_mbuf* frame, const wire::MacAddress& next_hop) {
  std::ranges::copy(next_hop, BytesOf(frame).begin());
  if (outgoing_.size() == kBurst) SendBurst();
  outgoing_.push_back(frame);
}

void WorkerInterface::SendBurst() {
  if (outgoing_.empty()) return;
  if (link_ != nullptr && state_.up) {
    link_->Transmit({outgoing_.data(), outgoing_.size()});
  } else {
    for (rte_mbuf* frame : outgoing_) Discard(frame, PortCounter::kDropTxFailed);
  }
  outgoing_.clear();
}

void WorkerInterface::Discard(rte_mbuf* packet, PortCounter reason) {
  counters().Add(reason);
  rte_pktmbuf_free(packet);
}

void WorkerInterface::OnFrame(Bytes frame, bool l4_checksum_verified) {
  const Bytes ip = wire::IpDatagramOf(frame);
  for (Protocol& protocol : protocols_) {
    if (protocol.OnDatagram(ip, l4_checksum_verified)) return;
  }
  link_->PassToKernel(frame);
}

PortCounters& WorkerInterface::counters() {
  return protocols_.empty() ? unreported_counters_ : protocols_.front().counters();
}

Time WorkerInterface::now() const { return set_.loop_.now(); }

bool InterfaceSet::Receive(bool poll_all) {
  const bool skip_drained = !poll_all && loop_.now() < skip_drained_until_;
  if (!skip_drained) AssumeDrained();
  bool worked = false;
  for (WorkerInterface& interface : interfaces_) {
    LinkQueue* link = interface.link_;
    const bool signalled = std::exchange(interface.link_signalled_, false);
    if (link == nullptr || (skip_drained && !signalled && link->is_drained())) continue;
    worked |= link->Receive();
  }
  return worked;
}

void InterfaceSet::Flush() {
  for (WorkerInterface& interface : interfaces_) {
    for (WorkerInterface::Protocol& protocol : interface.protocols_) protocol.EndBurst();
    interface.SendBurst();
  }
}

bool InterfaceSet::TryFinishTransmit() {
  bool finished = true;
  for (WorkerInterface& interface : interfaces_) {
    if (interface.link_ != nullptr) finished &= interface.link_->TryFinishTransmit();
  }
  return finished;
}

Time InterfaceSet::PrepareToSleep() {
  constexpr Duration kTransmitRetry = std::chrono::microseconds(50);
  Time until = TryFinishTransmit() ? kNever : loop_.now() + kTransmitRetry;
  for (WorkerInterface& interface : interfaces_) {
    if (interface.link_ != nullptr) until = std::min(until, interface.link_->PrepareToSleep());
  }
  return until;
}

}  // namespace verbsd::datapath
