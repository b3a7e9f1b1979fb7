#include "datapath/stream/tcp_port.h"

#include <netinet/in.h>
#include <rte_tcp.h>

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {
namespace {

// A device is down long before its interface's MTU is this small.
constexpr size_t kMinMtu = 256;
constexpr size_t kMaxMtu = Dpdk::kJumboFrameRoom - sizeof(wire::EthernetHeader);

}  // namespace

TcpPort::TcpPort(EventLoop& loop, Mailbox& mailbox, const WorkerDevice& device, Shared& shared)
    : loop_(loop),
      mailbox_(mailbox),
      device_(device),
      shared_(shared),
      stack_(*this, device.counters.port, shared.secret, shared.settings) {
  mailbox_.Add(device_.id, *this);
  device_.interface.protocols().push_back(*this);
}

TcpPort::~TcpPort() {
  stack_.AbortAll(ECONNABORTED);
  mailbox_.Remove(device_.id);
}

// Receiving.

bool TcpPort::OnDatagram(Bytes ip, bool l4_checksum_verified) {
  wire::Datagram datagram;
  if (const Drop not_tcp = wire::ParseIp(ip, tcp::kIpProtocol, datagram)) return false;
  const std::optional<tcp::Endpoints> ends = tcp::PeekEndpoints(datagram);
  const std::optional<size_t> worker = ends ? WorkerOf(*ends) : std::nullopt;
  if (worker == mailbox_.worker()) {
    stack_.Receive(loop_.now(), datagram.whole, l4_checksum_verified);
  } else if (worker) {
    const uint32_t note = l4_checksum_verified ? uint32_t{kChecksumVerified} : 0;
    mailbox_.Post(*worker, device_.id, note, datagram.whole);
  }
  return worker.has_value();
}

// The connection may have moved while the segment waited, so the segment is steered again.
void TcpPort::OnForwarded(Bytes ip, uint32_t note) {
  if ((note & kDeclined) || !OnDatagram(ip, note & kChecksumVerified)) {
    stack_.Receive(loop_.now(), ip, note & kChecksumVerified);
  }
}

std::optional<size_t> TcpPort::WorkerOf(const tcp::Endpoints& ends) const {
  const TcpSteering& steering = shared_.steering;
  if (const auto found = steering.connections.find(ends); found != steering.connections.end()) {
    return found->second;
  }
  // The kernel may be routing segments for other hosts, and none from the wire may pose as ours.
  const bool for_listener = steering.listener_counts.contains(ends.local_port) &&
                            device_.interface.Owns(ends.local) &&
                            !device_.interface.Owns(ends.remote) && !ends.remote.is_loopback();
  return for_listener ? std::optional(TcpSteering::kHomeWorker) : std::nullopt;
}

// Takes a segment that this stack has no use for. A connection that has ended here may be opening
// again on the home worker. And the kernel may have older connections on a port that we listen on.
bool TcpPort::ForwardUnmatched(const tcp::Endpoints& ends, Bytes datagram) {
  if (mailbox_.worker() != TcpSteering::kHomeWorker) {
    mailbox_.Post(TcpSteering::kHomeWorker, device_.id, kChecksumVerified | kDeclined, datagram);
    return true;
  }
  EthernetQueue* link = device_.interface.ethernet();
  if (shared_.steering.connections.contains(ends) || link == nullptr || datagram.size() > kMaxMtu) {
    return false;
  }
  MutableBytes rest = scratch_;
  Put(rest, wire::EthernetHeader{.destination = device_.interface.state().mac,
                                 .ether_type = wire::EtherTypeOf(ends.local)});
  std::ranges::copy(datagram, rest.begin());
  link->PassToKernel(Bytes(scratch_).first(sizeof(wire::EthernetHeader) + datagram.size()));
  return true;
}

void TcpPort::OnRemoved(const tcp::Endpoints& ends) {
  if (shared_.steering.connections.contains(ends)) shared_.removed.Post(ends);
}

// Sending.

// It needs no budget: the QPs' turns and the TCP windows bound what there is to send.
void TcpPort::EndBurst() {
  stack_.Transmit(loop_.now(), UINT32_MAX);
  loop_.timers().ArmBy(*this, stack_.deadline());
}

size_t TcpPort::mtu() const {
  return std::clamp<size_t>(device_.interface.state().mtu, kMinMtu, kMaxMtu);
}

bool TcpPort::offloads_checksum() const {
  const EthernetQueue* link = device_.interface.ethernet();
  return link != nullptr && link->offloads_tcp_checksum();
}

MutableBytes TcpPort::Reserve(size_t size) {
  reserved_ = rte_pktmbuf_alloc(mailbox_.pool());
  if (reserved_ == nullptr) return MutableBytes(scratch_).first(size);
  reserved_->pkt_len = reserved_->data_len = static_cast<uint16_t>(size);
  return BytesOf(reserved_);
}

void TcpPort::Commit(const wire::IpAddress& destination) {
  if (reserved_ == nullptr) return counters().Add(PortCounter::kDropNoBuffer);
  // The interface's MTU can shrink under a connection.
  if (reserved_->data_len > mtu()) {
    counters().Add(PortCounter::kDropTxFailed);
    return rte_pktmbuf_free(reserved_);
  }
  // A checksum that the stack has left zero is filled in by the link, or by its NIC.
  const bool v4 = destination.is_v4();
  reserved_->l2_len = sizeof(wire::EthernetHeader);
  reserved_->l3_len = v4 ? sizeof(wire::Ipv4Header) : sizeof(wire::Ipv6Header);
  Bytes checksum = BytesOf(reserved_).subspan(reserved_->l3_len + offsetof(rte_tcp_hdr, cksum));
  if (Take<uint16_t>(checksum) == 0) {
    reserved_->ol_flags = RTE_MBUF_F_TX_TCP_CKSUM | (v4 ? RTE_MBUF_F_TX_IPV4 : RTE_MBUF_F_TX_IPV6);
  }
  device_.interface.Send(destination, reserved_);
}

}  // namespace verbsd::datapath
