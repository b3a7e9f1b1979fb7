#include "datapath/roce/roce_port.h"

#include "datapath/queues/scheduler.h"
#include "datapath/roce/roce_qp.h"
#include "protocol/roce/peer/path_probe.h"
#include "protocol/wire/icrc.h"

namespace verbsd::datapath {
namespace {

// Two MADs in one datagram are a GSO probe that was not segmented. See roce::GsoProof.
bool IsUncutProbe(const wire::Packet& packet) {
  return packet.destination_qp == wire::kGeneralServicesQp &&
         packet.payload.size() > 2 * sizeof(wire::Mad);
}

bool IsProbeReply(const wire::Flow& flow, const wire::Packet& packet) {
  Bytes payload = packet.payload;
  return packet.destination_qp == wire::kGeneralServicesQp && payload.size() == sizeof(wire::Mad) &&
         roce::GsoProof::IsReply(flow.source, Take<wire::Mad>(payload));
}

}  // namespace

RocePort::RocePort(RoceDemux& demux, const WorkerDevice& device, const Options& options,
                   roce::PeerTable& peers, MessageQueue<ReceivedMad>& mads)
    : demux_(demux),
      mailbox_(demux.mailbox_),
      id_(device.id),
      interface_(device.interface),
      counters_(device.counters.port),
      options_(options),
      peers_(peers),
      mads_(mads),
      drop_runs_(demux.loop_, device.incidents) {
  mailbox_.Add(id_, *this);
  demux_.ports_.push_back(*this);
  interface_.protocols().push_front(*this);
}

RocePort::~RocePort() { mailbox_.Remove(id_); }

void RocePort::Add(RoceQp& qp) { qps_[qp.spec().number] = &qp; }

void RocePort::Remove(RoceQp& qp) {
  qps_.erase(qp.spec().number);
  if (const auto entry = qp.roce().time_wait_entry()) {
    time_wait_.Add(demux_.loop_.now(), qp.spec().number, *entry);
  }
}

RoceQp* RocePort::FindQp(wire::QpNumber number) const {
  RoceQp* open = demux_.receiver_;
  if (open != nullptr && open->spec().number == number && &open->port() == this) return open;
  const auto found = qps_.find(number);
  return found != qps_.end() ? found->second : nullptr;
}

void RocePort::Detach(RoceQp& qp, const wire::IpAddress& group) {
  std::erase(members_[group], &qp);
  if (members_[group].empty()) members_.erase(group);
}

RocePort* RocePort::LocalPortOf(const wire::IpAddress& address) {
  if (known_remote_ == address) return nullptr;
  RocePort* port = Owns(address) ? this : demux_.PortOwning(address, interface_);
  if (port == nullptr) known_remote_ = address;
  return port;
}

// Until a host makes a grant, it is assumed to have the same kind of link.
std::shared_ptr<roce::Peer> RocePort::PeerAt(const wire::IpAddress& host,
                                             std::optional<uid_t> faulty_user) {
  return peers_.At(host, Owns(host) ? LinkQueue::kPathWindow : queue_capacity(), faulty_user);
}

uint32_t RocePort::queue_capacity() const {
  const LinkQueue* link = interface_.link();
  const uint32_t packets =
      link != nullptr ? link->PathWindow(active_mtu()) : LinkQueue::kPathWindow;
  return std::max(packets, 2 * roce::SharedWindow::kTurn);
}

// Packets that stay in the daemon cross no network that could lose them.
roce::bulk::Pool* RocePort::BulkPoolFor(const wire::IpAddress& host) {
  return options_.bulk_leg && LocalPortOf(host) == nullptr ? &bulk_pool_ : nullptr;
}

// Sending.

roce::PacketWriter RocePort::Open(const wire::Flow& flow, roce::Peer* peer, size_t max_payload) {
  LinkQueue* link = interface_.link();
  if (link != nullptr && interface_.state().up && max_payload <= active_mtu() &&
      !flow.destination.is_multicast() && LocalPortOf(flow.destination) == nullptr &&
      !demux_.capture_.is_on()) {
    return {link->Open(flow, peer), flow, counters_};
  }
  detour_.flow = flow;
  detour_.peer = peer;
  return {*this, flow, counters_};
}

MutableBytes RocePort::Reserve(size_t size) {
  detour_.size = size;
  return MutableBytes(detour_.bytes).subspan(detour_.flow.header_size(), size);
}

void RocePort::SendBuilt(const wire::Flow& flow, Bytes udp_payload, bool corrupted) {
  detour_.flow = flow;
  detour_.peer = nullptr;
  std::ranges::copy(udp_payload, Reserve(udp_payload.size()).begin());
  SendDetour(corrupted);
}

void RocePort::SendDetour(bool corrupted) {
  const wire::Flow& flow = detour_.flow;
  const Bytes headers = wire::EmitDatagramHeaders(flow, detour_.size, detour_.bytes);
  const Bytes datagram = Bytes(detour_.bytes).first(headers.size() + detour_.size);
  const Bytes payload = datagram.last(detour_.size);
  demux_.capture_.OnSent(id_, datagram);

  if (flow.destination.is_multicast()) {
    if (interface_.state().groups.contains(flow.destination) && !corrupted) {
      ForwardToAllWorkers(headers, payload);
    }
    if (interface_.link() == nullptr) return;
  } else if (RocePort* local = LocalPortOf(flow.destination)) {
    counters_.Add(PortCounter::kLocalPkts);
    if (corrupted) return local->Discard({flow, headers}, payload, PortCounter::kDropBadIcrc);
    Bytes bth = payload;
    const size_t worker = WorkerOfQp(Take<wire::Bth>(bth).destination_qp, mailbox_.worker_count());
    return mailbox_.Post(worker, local->id_, ToInteger(flow.source_qp), datagram);
  }
  CopyToLink(payload, corrupted);
}

void RocePort::CopyToLink(Bytes udp_payload, bool corrupted) {
  if (interface_.link() == nullptr) return counters_.Add(PortCounter::kDropNoNeighbour);
  // The interface's MTU can shrink under a QP, and the kernel would drop these silently.
  const size_t size = detour_.flow.header_size() + udp_payload.size();
  if (!interface_.state().up || size > active_mtu() + wire::kMaxXrcOverhead) {
    return counters_.Add(PortCounter::kDropTxFailed);
  }
  roce::PacketSink& sink = interface_.link()->Open(detour_.flow, detour_.peer);
  std::ranges::copy(udp_payload, sink.Reserve(udp_payload.size()).begin());
  corrupted ? sink.CommitCorrupted() : sink.Commit();
}

// Receiving.

bool RocePort::OnRun(const PacketRun& run) {
  const Drop bad_addresses = CheckAddresses(run.flow);
  if (bad_addresses) {
    if (RocePort* sibling = SiblingAt(run.flow.destination)) return sibling->OnRun(run);
  }
  const wire::Icrc icrc(run.headers);
  std::optional<uint16_t> guess = run.guessed_identification;
  const auto has_good_icrc = [&](Bytes payload) {
    if (!guess) return icrc.Verify(payload);
    const std::optional<uint16_t> found = icrc.FindIdentification(payload, *guess);
    guess = found.value_or(*guess) + 1;
    return found.has_value();
  };

  wire::Packet packet;
  for (std::span<const Bytes> left = run.payloads; !left.empty();) {
    const Bytes payload = left.front();
    Drop drop = bad_addresses ? bad_addresses : wire::ParsePacket(payload, packet);
    if (!drop && !has_good_icrc(payload)) {
      drop = IsUncutProbe(packet) ? PortCounter::kDropUncutProbe : PortCounter::kDropBadIcrc;
    }
    if (drop) {
      if (!roce::PathProbe::IsKnock(payload)) Discard(run, payload, *drop);
    } else if (run.flow.destination.is_multicast()) {
      ForwardToAllWorkers(run.headers, payload);
    } else if (RoceQp* qp = FindQp(packet.destination_qp)) {
      if (packet.can_lead_train() && !demux_.capture_.is_on()) {
        wire::ExtendTrain(packet, left, followers_, has_good_icrc);
      }
      CountArrival(run, payload, packet.count());
      RecordArrival(run, payload);
      demux_.BatchFor(*qp).Receive(run, payload, packet);
    } else {
      Steer(run, payload, packet);
    }
    left = left.subspan(drop ? 1 : packet.count());
  }
  return true;
}

// A link that shares its NIC lets only RoCE through, so there this is a damaged packet of ours.
bool RocePort::OnOtherDatagram(Bytes ip, PortCounter drop, bool /*l4_checksum_verified*/) {
  if (interface_.ethernet()->owns_nic()) return false;
  Discard({}, ip, drop);
  return true;
}

Drop RocePort::CheckAddresses(const wire::Flow& flow) {
  if (!Owns(flow.destination) && !interface_.state().groups.contains(flow.destination)) {
    return PortCounter::kDropForeignAddress;
  }
  if (flow.source.is_multicast() || flow.source.is_unspecified()) {
    return PortCounter::kDropBadIpHeader;
  }
  // A packet from the wire may not claim one of our own addresses.
  if (LocalPortOf(flow.source) != nullptr) return PortCounter::kDropWrongPeer;
  return {};
}

// Returns the port whose packets come here when this interface has answered ARP in its place.
[[gnu::noinline]] RocePort* RocePort::SiblingAt(const wire::IpAddress& address) {
  if (Owns(address) || std::ranges::count(interface_.state().siblings, address) == 0)
    return nullptr;
  return demux_.LinkedPortOwning(address);
}

// The packet is for no QP of this worker.
void RocePort::Steer(const wire::Envelope& envelope, Bytes udp_payload,
                     const wire::Packet& packet) {
  const size_t worker = WorkerOfQp(packet.destination_qp, mailbox_.worker_count());
  if (worker == mailbox_.worker()) return Deliver(envelope, udp_payload, packet);
  mailbox_.Post(worker, id_, 0, envelope.headers, udp_payload);
}

void RocePort::ForwardToAllWorkers(Bytes headers, Bytes udp_payload) {
  for (size_t worker = 0; worker < mailbox_.worker_count(); ++worker) {
    mailbox_.Post(worker, id_, 0, headers, udp_payload);
  }
}

// The datagram was made by this daemon, or another worker has already checked it.
void RocePort::OnForwarded(Bytes ip, uint32_t source_qp) {
  wire::Datagram datagram;
  wire::Packet packet;
  Drop drop = wire::ParseDatagram(ip, datagram);
  if (!drop) drop = wire::ParsePacket(datagram.payload, packet);
  if (drop) return counters_.Add(*drop);
  if (datagram.flow.destination.is_multicast()) return DeliverMulticast(datagram, packet);
  datagram.flow.source_qp = wire::QpNumber{source_qp};
  Deliver(datagram, datagram.payload, packet);
}

void RocePort::Deliver(const wire::Envelope& envelope, Bytes udp_payload,
                       const wire::Packet& packet) {
  // No counter includes a GSO probe or its reply, which are the link's own business.
  if (!IsProbeReply(envelope.flow, packet)) CountArrival(envelope, udp_payload);
  if (packet.destination_qp == wire::kGeneralServicesQp) {
    const Drop drop = DeliverMad(envelope.flow, packet);
    drop ? Discard(envelope, udp_payload, *drop) : RecordArrival(envelope, udp_payload);
  } else if (RoceQp* qp = FindQp(packet.destination_qp)) {
    RecordArrival(envelope, udp_payload);
    demux_.BatchFor(*qp).Receive(envelope, udp_payload, packet);
  } else if (time_wait_.Answer(demux_.loop_.now(), envelope.flow, packet, *this)) {
    RecordArrival(envelope, udp_payload);
    counters_.Add(PortCounter::kDuplicateRequest);
  } else {
    Discard(envelope, udp_payload, PortCounter::kDropUnknownQp, packet.destination_qp);
  }
}

// Every worker gets a copy of a multicast datagram, and only the first counts it.
void RocePort::DeliverMulticast(const wire::Datagram& datagram, const wire::Packet& packet) {
  const wire::IpAddress& group = datagram.flow.destination;
  const bool wanted =
      packet.destination_qp == wire::kMulticastQp && interface_.state().groups.contains(group);
  if (mailbox_.worker() == 0) {
    CountArrival(datagram, datagram.payload);
    wanted
        ? RecordArrival(datagram, datagram.payload)
        : Discard(datagram, datagram.payload, PortCounter::kDropUnknownQp, packet.destination_qp);
  }
  const auto members = members_.find(group);
  if (!wanted || members == members_.end()) return;
  for (RoceQp* qp : members->second) {
    demux_.BatchFor(*qp).Receive(datagram, datagram.payload, packet);
  }
}

Drop RocePort::DeliverMad(const wire::Flow& flow, const wire::Packet& packet) {
  constexpr size_t kMaxWaitingMads = 2048;
  if (packet.service != wire::Service::kUd) return PortCounter::kDropWrongService;
  if (packet.deth.qkey != wire::kGeneralServicesQkey) return PortCounter::kDropBadQkey;
  if (packet.payload.size() != sizeof(wire::Mad)) return PortCounter::kDropBadMad;
  Bytes payload = packet.payload;
  if (mads_.Post({flow, Take<wire::Mad>(payload)}, kMaxWaitingMads)) return {};
  return PortCounter::kDropQueueFull;
}

void RocePort::CountArrival(const wire::Envelope& envelope, Bytes udp_payload, uint32_t packets) {
  counters_.Add(PortCounter::kRcvdPkts, packets);
  counters_.Add(PortCounter::kRcvdBytes, packets * (envelope.headers.size() + udp_payload.size()));
}

// A capture has had the device's own packets already, as they were sent.
void RocePort::RecordArrival(const wire::Envelope& envelope, Bytes udp_payload) {
  Capture& capture = demux_.capture_;
  if (!capture.is_on() || Owns(envelope.flow.source)) return;
  capture.OnReceived(id_, envelope.headers, udp_payload);
}

[[gnu::noinline]] void RocePort::Discard(const wire::Envelope& envelope, Bytes udp_payload,
                                         PortCounter reason, std::optional<wire::QpNumber> qp) {
  counters_.Add(reason);
  // A group's packets go on arriving for a while after the last member has left.
  const bool is_for_old_group =
      reason == PortCounter::kDropForeignAddress && envelope.flow.destination.is_multicast();
  if (!is_for_old_group) drop_runs_.Add({envelope.flow.source, reason, qp}, 1);
  // The ICRC of the daemon's own packets was never written, and its place has stale bytes.
  const bool has_icrc = LocalPortOf(envelope.flow.source) == nullptr;
  demux_.capture_.OnDropped(id_, reason, envelope.headers, udp_payload, has_icrc);
}

// A link-local address such as fe80::1 may be ours on one link and a neighbour's on another. One
// that is made from a MAC address, as GID 0 is, means the same everywhere.
RocePort* RoceDemux::PortOwning(const wire::IpAddress& address, const WorkerInterface& from) {
  if (address.is_link_local() && from.link() != nullptr && !wire::ImpliedMac(address)) {
    return nullptr;
  }
  for (RocePort& port : ports_) {
    if (port.Owns(address)) return &port;
  }
  return nullptr;
}

RocePort* RoceDemux::LinkedPortOwning(const wire::IpAddress& address) {
  for (RocePort& port : ports_) {
    if (port.has_link() && port.Owns(address)) return &port;
  }
  return nullptr;
}

bool RoceDemux::IsInTimeWait(wire::QpNumber qp) const {
  return std::ranges::any_of(ports_, [&](const RocePort& port) { return port.IsInTimeWait(qp); });
}

RoceQp& RoceDemux::BatchFor(RoceQp& qp) {
  if (receiver_ != &qp) {
    EndReceiveBatch();
    receiver_ = &qp;
    // The application is likely to post an answer.
    qp.context().scheduler().StartPolling(qp.context());
  }
  return qp;
}

void RoceDemux::EndReceiveBatch() {
  if (receiver_ != nullptr) std::exchange(receiver_, nullptr)->EndReceiveBatch();
}

}  // namespace verbsd::datapath
