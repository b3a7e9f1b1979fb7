#include "datapath/roce/roce_port.h"

#include "datapath/eal/mbuf.h"
#include "datapath/queues/scheduler.h"
#include "datapath/roce/roce_qp.h"
#include "protocol/wire/icrc.h"

namespace verbsd::datapath {

RocePort::RocePort(RoceDemux& demux, const WorkerDevice& device, const Options& options,
                   MessageQueue<ReceivedMad>& mads)
    : demux_(demux),
      mailbox_(demux.mailbox_),
      id_(device.id),
      interface_(device.interface),
      counters_(device.counters.port),
      options_(options),
      mads_(mads) {
  mailbox_.Add(id_, *this);
  demux_.ports_.push_back(*this);
  interface_.protocols().push_front(*this);
}

RocePort::~RocePort() {
  mailbox_.Remove(id_);
  rte_pktmbuf_free(reserved_);
}

void RocePort::Add(RoceQp& qp) { qps_[qp.spec().number] = &qp; }

void RocePort::Remove(RoceQp& qp) {
  qps_.erase(qp.spec().number);
  if (const auto entry = qp.roce().time_wait_entry()) {
    time_wait_.Add(demux_.loop_.now(), qp.spec().number, *entry);
  }
}

RoceQp* RocePort::FindQp(wire::QpNumber number) const {
  const auto found = qps_.find(number);
  return found != qps_.end() ? found->second : nullptr;
}

void RocePort::Detach(RoceQp& qp, const wire::IpAddress& group) {
  std::erase(members_[group], &qp);
  if (members_[group].empty()) members_.erase(group);
}

RocePort* RocePort::LocalPortOf(const wire::IpAddress& address) {
  return Owns(address) ? this : demux_.PortOwning(address);
}

std::shared_ptr<roce::PathWindow> RocePort::WindowTo(const wire::IpAddress& host) {
  if (auto window = windows_[host].lock()) return window;
  // Unused entries are swept when the table is about to grow, which amortises the cost.
  if (windows_.size() * 4 > windows_.capacity() * 3) {
    absl::erase_if(windows_, [](const auto& entry) { return entry.second.expired(); });
  }
  const LinkQueue* link = Owns(host) ? nullptr : interface_.link();
  const uint32_t whole = link != nullptr ? link->PathWindow(active_mtu()) : LinkQueue::kPathWindow;
  const auto share = static_cast<uint32_t>(whole / mailbox_.worker_count());
  auto window = std::make_shared<roce::PathWindow>(std::max(share, 2 * roce::PathWindow::kGrant));
  windows_[host] = window;
  return window;
}

// Packets that stay in the daemon cross no network that could lose them.
roce::bulk::Pool* RocePort::BulkPoolFor(const wire::IpAddress& host) {
  return options_.bulk_leg && LocalPortOf(host) == nullptr ? &bulk_pool_ : nullptr;
}

// Sending.

MutableBytes RocePort::Reserve(const wire::Flow& flow, size_t size) {
  if (reserved_ == nullptr) reserved_ = rte_pktmbuf_alloc(mailbox_.pool());
  if (reserved_ == nullptr) return MutableBytes(discarded_).first(size);
  reserved_->pkt_len = reserved_->data_len = static_cast<uint16_t>(flow.header_size() + size);
  return BytesOf(reserved_).last(size);
}

void RocePort::Commit(const wire::Flow& flow, wire::QpNumber destination_qp) {
  rte_mbuf* packet = std::exchange(reserved_, nullptr);
  if (packet == nullptr) return counters_.Add(PortCounter::kDropNoBuffer);
  wire::EmitDatagramHeaders(flow, BytesOf(packet));
  counters_.Add(PortCounter::kSentPkts);
  counters_.Add(PortCounter::kSentBytes, packet->data_len);
  demux_.capture_.OnSent(id_, BytesOf(packet));

  if (flow.destination.is_multicast()) {
    if (interface_.state().groups.contains(flow.destination)) ForwardToAllWorkers(BytesOf(packet));
    if (interface_.link() == nullptr) return rte_pktmbuf_free(packet);
  } else if (const RocePort* local = LocalPortOf(flow.destination)) {
    counters_.Add(PortCounter::kLocalPkts);
    const size_t worker = WorkerOfQp(destination_qp, mailbox_.worker_count());
    return mailbox_.Post(worker, local->id_, packet, ToInteger(flow.source_qp));
  }
  SendOnLink(flow.destination, packet);
}

void RocePort::SendOnLink(const wire::IpAddress& destination, rte_mbuf* packet) {
  if (const LinkQueue* link = interface_.link()) {
    // The interface's MTU can shrink under a QP, and the kernel would drop these silently.
    if (packet->data_len > active_mtu() + wire::kMaxOverhead) {
      return interface_.Discard(packet, PortCounter::kDropTxFailed);
    }
    if (link->kind() != LinkQueue::Kind::kKernelUdp) wire::SealIcrc(BytesOf(packet));
  }
  interface_.Send(destination, packet);
}

void RocePort::ForwardToAllWorkers(Bytes datagram) {
  for (size_t worker = 0; worker < mailbox_.worker_count(); ++worker) {
    mailbox_.PostCopy(worker, id_, datagram, 0);
  }
}

// Receiving.

bool RocePort::OnDatagram(Bytes ip, bool /*l4_checksum_verified*/) {
  wire::Datagram datagram;
  Drop drop = wire::ParseDatagram(ip, datagram);
  if (drop && interface_.link()->kind() == LinkQueue::Kind::kOwnedNic) return false;
  wire::Packet packet;
  if (!drop) drop = Check(datagram, packet);

  if (drop) {
    counters_.Add(*drop);
    demux_.capture_.OnArrival(id_, Capture::Kind::kDropped, ip);
  } else if (datagram.flow.destination.is_multicast()) {
    ForwardToAllWorkers(datagram.whole);
  } else if (const size_t worker = WorkerOfQp(packet.destination_qp, mailbox_.worker_count());
             worker != mailbox_.worker()) {
    mailbox_.PostCopy(worker, id_, datagram.whole, 0);
  } else {
    Deliver(datagram, packet);
  }
  return true;
}

Drop RocePort::Check(const wire::Datagram& datagram, wire::Packet& packet) {
  const wire::Flow& flow = datagram.flow;
  if (!Owns(flow.destination) && !interface_.state().groups.contains(flow.destination)) {
    return PortCounter::kDropForeignAddress;
  }
  if (flow.source.is_multicast() || flow.source.is_unspecified()) {
    return PortCounter::kDropBadIpHeader;
  }
  // A packet from the wire may not claim one of our own addresses.
  if (LocalPortOf(flow.source) != nullptr) return PortCounter::kDropWrongPeer;
  if (const Drop drop = wire::ParsePacket(datagram.udp_payload, packet)) return drop;

  // A UDP socket does not show the IPv4 identification field, which the ICRC covers.
  const bool icrc_ok = interface_.link()->kind() == LinkQueue::Kind::kKernelUdp
                           ? wire::VerifyIcrcOfAnyIdentification(datagram.whole)
                           : wire::VerifyIcrc(datagram.whole);
  if (icrc_ok) return {};
  // Two MADs in one datagram are a GSO probe that was not segmented. See link/socket/gso_peers.h.
  const bool two_mads = packet.destination_qp == wire::kGeneralServicesQp &&
                        packet.payload.size() > 2 * sizeof(wire::Mad);
  return two_mads ? PortCounter::kDropUncutProbe : PortCounter::kDropBadIcrc;
}

// The datagram was made by this daemon, or another worker has already checked it.
void RocePort::OnForwarded(Bytes ip, uint32_t source_qp) {
  wire::Datagram datagram;
  wire::Packet packet;
  Drop drop = wire::ParseDatagram(ip, datagram);
  if (!drop) drop = wire::ParsePacket(datagram.udp_payload, packet);
  if (drop) return counters_.Add(*drop);
  if (datagram.flow.destination.is_multicast()) return DeliverMulticast(datagram, packet);
  datagram.flow.source_qp = wire::QpNumber{source_qp};
  Deliver(datagram, packet);
}

void RocePort::Deliver(const wire::Datagram& datagram, const wire::Packet& packet) {
  CountArrival(datagram);
  if (packet.destination_qp == wire::kGeneralServicesQp) {
    if (const Drop drop = DeliverMad(datagram, packet)) counters_.Add(*drop);
  } else if (RoceQp* qp = FindQp(packet.destination_qp)) {
    demux_.DeliverTo(*qp, datagram, packet);
  } else if (time_wait_.Answer(demux_.loop_.now(), datagram.flow, packet, *this)) {
    counters_.Add(PortCounter::kDuplicateRequest);
  } else {
    counters_.Add(PortCounter::kDropUnknownQp);
  }
}

// Every worker gets a copy of a multicast datagram, and only the first counts it.
void RocePort::DeliverMulticast(const wire::Datagram& datagram, const wire::Packet& packet) {
  const wire::IpAddress& group = datagram.flow.destination;
  const bool wanted =
      packet.destination_qp == wire::kMulticastQp && interface_.state().groups.contains(group);
  if (mailbox_.worker() == 0) {
    CountArrival(datagram);
    if (!wanted) counters_.Add(PortCounter::kDropUnknownQp);
  }
  const auto members = members_.find(group);
  if (!wanted || members == members_.end()) return;
  for (RoceQp* qp : members->second) demux_.DeliverTo(*qp, datagram, packet);
}

Drop RocePort::DeliverMad(const wire::Datagram& datagram, const wire::Packet& packet) {
  constexpr size_t kMaxWaitingMads = 2048;
  if (packet.service != wire::Service::kUd) return PortCounter::kDropWrongService;
  if (packet.deth.qkey != wire::kGeneralServicesQkey) return PortCounter::kDropBadQkey;
  if (packet.payload.size() != sizeof(wire::Mad)) return PortCounter::kDropBadMad;
  Bytes payload = packet.payload;
  if (mads_.Post({datagram.flow, Take<wire::Mad>(payload)}, kMaxWaitingMads)) return {};
  return PortCounter::kDropQueueFull;
}

void RocePort::CountArrival(const wire::Datagram& datagram) {
  counters_.Add(PortCounter::kRcvdPkts);
  counters_.Add(PortCounter::kRcvdBytes, datagram.whole.size());
  Capture& capture = demux_.capture_;
  if (!capture.is_on() || Owns(datagram.flow.source)) return;
  capture.OnArrival(id_, Capture::Kind::kReceived, datagram.whole);
}

RocePort* RoceDemux::PortOwning(const wire::IpAddress& address) {
  if (address.is_link_local()) return nullptr;
  for (RocePort& port : ports_) {
    if (port.Owns(address)) return &port;
  }
  return nullptr;
}

bool RoceDemux::IsInTimeWait(wire::QpNumber qp) const {
  return std::ranges::any_of(ports_, [&](const RocePort& port) { return port.IsInTimeWait(qp); });
}

void RoceDemux::DeliverTo(RoceQp& qp, const wire::Datagram& datagram, const wire::Packet& packet) {
  if (receiver_ != &qp) {
    EndReceiveBatch();
    receiver_ = &qp;
    // The application is likely to post an answer.
    qp.context().scheduler().StartPolling(qp.context());
  }
  qp.Receive(datagram, packet);
}

void RoceDemux::EndReceiveBatch() {
  if (receiver_ != nullptr) std::exchange(receiver_, nullptr)->EndReceiveBatch();
}

}  // namespace verbsd::datapath
