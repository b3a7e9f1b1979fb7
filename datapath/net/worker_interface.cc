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
  if (link_ != nullptr) link_->Flush(false);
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
  if (ethernet() == nullptr) return Discard(datagram, PortCounter::kDropNoNeighbour);
  if (!state_.up) return Discard(datagram, PortCounter::kDropTxFailed);
  ethernet()->SendDatagram(destination, datagram);
}

bool WorkerInterface::Address(const AddressPair& ends, wire::EthernetHeader& header) {
  const wire::MacAddress* known = neighbours_.Find(ends);
  const auto next_hop = known != nullptr ? *known : wire::ImpliedMac(ends.destination);
  header = {next_hop.value_or(wire::MacAddress{}), state_.mac, wire::EtherTypeOf(ends.destination)};
  return next_hop.has_value();
}

// Frames for hosts that never answer may take only a third of the worker's buffers.
void WorkerInterface::AwaitNextHop(const AddressPair& ends, rte_mbuf* frame) {
  const size_t limit = set_.buffers_ / 3 / set_.interfaces_.size();
  if (!neighbours_.TryQueue(ends, frame, limit)) {
    Discard(frame, PortCounter::kDropNoNeighbour);
  }
}

void WorkerInterface::SetNeighbour(const AddressPair& ends,
                                   const std::optional<wire::MacAddress>& mac) {
  for (rte_mbuf* frame : neighbours_.Update(ends, mac)) {
    if (mac && ethernet() != nullptr && state_.up) {
      std::ranges::copy(*mac, BytesOf(frame).begin());
      ethernet()->SendFrame(frame);
    } else {
      Discard(frame, mac ? PortCounter::kDropTxFailed : PortCounter::kDropNoNeighbour);
    }
  }
}

void WorkerInterface::Discard(rte_mbuf* packet, PortCounter reason) {
  counters().Add(reason);
  rte_pktmbuf_free(packet);
}

bool WorkerInterface::OnRun(const PacketRun& run) {
  return std::ranges::any_of(protocols_, [&](Protocol& protocol) { return protocol.OnRun(run); });
}

bool WorkerInterface::OnOtherFrame(Bytes frame, PortCounter drop, bool l4_checksum_verified) {
  return std::ranges::any_of(protocols_, [&](Protocol& protocol) {
    return protocol.OnOtherDatagram(wire::IpDatagramOf(frame), drop, l4_checksum_verified);
  });
}

PortCounters& WorkerInterface::counters() {
  return protocols_.empty() ? unreported_counters_ : protocols_.front().counters();
}

Time WorkerInterface::now() const { return set_.loop_.now(); }

rte_mempool* WorkerInterface::pool() const { return set_.pool_; }

bool InterfaceSet::Receive(bool poll_all) {
  bool worked = false;
  for (WorkerInterface& interface : interfaces_) {
    LinkQueue* link = interface.link_;
    const bool signalled = std::exchange(interface.link_signalled_, false);
    if (link == nullptr || (!poll_all && !signalled && link->is_drained())) continue;
    worked |= link->Receive();
  }
  return worked;
}

void InterfaceSet::Flush(bool more) {
  for (WorkerInterface& interface : interfaces_) {
    for (WorkerInterface::Protocol& protocol : interface.protocols_) protocol.EndBurst();
    if (interface.link_ != nullptr) interface.link_->Flush(more);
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
