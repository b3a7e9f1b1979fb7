#include "datapath/stream/tcp_port.h"

#include <algorithm>

#include "datapath/eal/mbuf.h"
#include "datapath/worker/worker.h"

namespace verbsd::datapath {
namespace {

// A device is down long before its interface's MTU is this small.
constexpr size_t kMinMtu = 256;
constexpr size_t kMaxMtu = Dpdk::kJumboFrameRoom - sizeof(wire::EthernetHeader);

}  // namespace

TcpPort::TcpPort(Worker& worker, const Spec& spec, const TcpSteering& steering, int ended_fd)
    : worker_(worker),
      link_port_(worker.port(spec.link_port)),
      device_port_(worker.port(spec.device_port)),
      steering_(steering),
      ended_fd_(ended_fd),
      stack_(*this, device_port_.counters(), spec.secret, spec.settings) {
  link_port_.SetTcp(this);
}

TcpPort::~TcpPort() {
  stack_.AbortAll(ECONNABORTED);
  link_port_.SetTcp(nullptr);
}

// Receiving.

bool TcpPort::OnSegment(const wire::Datagram& datagram, bool summed) {
  const std::optional<tcp::Endpoints> ends = tcp::PeekEndpoints(datagram);
  const std::optional<size_t> owner = ends ? OwnerOf(*ends) : std::nullopt;
  if (owner == worker_.index()) {
    stack_.Receive(worker_.now(), datagram.whole, summed);
  } else if (owner) {
    SendTo(*owner, datagram.whole, summed ? uint32_t{kSummed} : 0);
  }
  return owner.has_value();
}

// Its connection may have moved while it waited, so it is steered again.
void TcpPort::OnForwarded(rte_mbuf* datagram) {
  const uint32_t notes = datagram->hash.usr;
  wire::Datagram ip;
  if ((notes & kDeclined) || wire::ParseIp(BytesOf(datagram), tcp::kIpProtocol, ip) ||
      !OnSegment(ip, notes & kSummed)) {
    stack_.Receive(worker_.now(), BytesOf(datagram), notes & kSummed);
  }
}

std::optional<size_t> TcpPort::OwnerOf(const tcp::Endpoints& ends) const {
  if (const auto found = steering_.connections.find(ends); found != steering_.connections.end()) {
    return found->second;
  }
  if (!steering_.listened.contains(ends.local_port)) return std::nullopt;
  // The kernel may be a router. And nothing on the wire may pose as this host.
  const auto ours = [&](const wire::IpAddress& address) {
    return !address.is_unspecified() &&
           std::ranges::count(device_port_.state().tcp_addresses, address) != 0;
  };
  if (!ours(ends.local) || ours(ends.remote) || ends.remote.is_loopback()) return std::nullopt;
  return TcpSteering::kHome;
}

// A connection that has ended here may be opening again at home. And on a port that we listen on,
// the kernel may have connections from before.
bool TcpPort::PassOn(const tcp::Endpoints& ends, Bytes datagram) {
  if (worker_.index() != TcpSteering::kHome) {
    SendTo(TcpSteering::kHome, datagram, kSummed | kDeclined);
    return true;
  }
  if (steering_.connections.contains(ends) || link_port_.link() == nullptr ||
      datagram.size() > kMaxMtu) {
    return false;
  }
  MutableBytes rest = scratch_;
  Put(rest, wire::EthernetHeader{.destination = link_port_.state().mac,
                                 .ether_type = wire::EtherTypeOf(ends.local)});
  std::ranges::copy(datagram, rest.begin());
  link_port_.link()->PassToKernel(
      Bytes(scratch_).first(sizeof(wire::EthernetHeader) + datagram.size()));
  return true;
}

void TcpPort::SendTo(size_t worker, Bytes datagram, uint32_t notes) {
  rte_mbuf* copy = CopyToBuffer(worker_.pool(), datagram);
  if (copy == nullptr) return device_port_.counters().Add(PortCounter::kDropNoBuffer);
  copy->packet_type = RTE_PTYPE_L4_TCP;
  copy->hash.usr = notes;
  worker_.PostTo(worker, link_port_, copy);
}

void TcpPort::OnRemoved(const tcp::Endpoints& ends) {
  if (!steering_.connections.contains(ends)) return;
  if (ended_.empty()) eventfd_write(ended_fd_, 1);
  ended_.push_back(ends);
}

// Sending.

// It needs no budget: the QPs' turns and the windows bound what there is to send.
void TcpPort::Transmit() {
  stack_.Transmit(worker_.now(), UINT32_MAX);
  worker_.timers().ArmBy(*this, stack_.deadline());
}

size_t TcpPort::mtu() const {
  return std::clamp<size_t>(device_port_.state().interface_mtu, kMinMtu, kMaxMtu);
}

bool TcpPort::sums() const { return link_port_.link() != nullptr && link_port_.link()->sums_tcp(); }

MutableBytes TcpPort::Reserve(size_t size) {
  building_ = rte_pktmbuf_alloc(worker_.pool());
  if (building_ == nullptr) return MutableBytes(scratch_).first(size);
  building_->pkt_len = building_->data_len = static_cast<uint16_t>(size);
  return BytesOf(building_);
}

void TcpPort::Commit(const wire::IpAddress& destination) {
  if (building_ == nullptr) return device_port_.counters().Add(PortCounter::kDropNoBuffer);
  // The interface's MTU can shrink under a connection.
  if (building_->data_len > mtu()) {
    device_port_.counters().Add(PortCounter::kDropTxFailed);
    return rte_pktmbuf_free(building_);
  }
  link_port_.SendTcp(destination, building_);
}

}  // namespace verbsd::datapath
