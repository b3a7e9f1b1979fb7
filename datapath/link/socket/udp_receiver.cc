#include "datapath/link/socket/udp_receiver.h"

#include <linux/sock_diag.h>
#include <netinet/udp.h>

namespace verbsd::datapath {
namespace {

constexpr int kBufferBytes = 4 << 20;

// A larger batch would evict its own start from the CPU cache, and delay the ACK for it.
constexpr size_t kBatchBytes = 128 << 10;

template <Plain T>
T ValueOf(const cmsghdr& control) {
  Bytes data(CMSG_DATA(&control), sizeof(T));
  return Take<T>(data);
}

wire::IpAddress AddressOf(in_addr address) {
  return wire::IpAddress::FromV4(std::bit_cast<wire::Ipv4Bytes>(address));
}

wire::IpAddress SourceOf(const sockaddr_in6& from) {
  if (from.sin6_family == AF_INET6) return std::bit_cast<wire::IpAddress>(from.sin6_addr);
  Bytes bytes = AsBytes(from);
  return AddressOf(Take<sockaddr_in>(bytes).sin_addr);
}

void ReadIpv4Control(const cmsghdr& control, wire::Flow& flow) {
  if (control.cmsg_type == IP_PKTINFO) {
    flow.destination = AddressOf(ValueOf<in_pktinfo>(control).ipi_addr);
  } else if (control.cmsg_type == IP_TOS) {
    flow.traffic_class = ValueOf<uint8_t>(control);
  } else if (control.cmsg_type == IP_TTL) {
    flow.hop_limit = static_cast<uint8_t>(ValueOf<int>(control));
  }
}

void ReadIpv6Control(const cmsghdr& control, wire::Flow& flow) {
  if (control.cmsg_type == IPV6_PKTINFO) {
    flow.destination = std::bit_cast<wire::IpAddress>(ValueOf<in6_pktinfo>(control).ipi6_addr);
  } else if (control.cmsg_type == kIpv6FlowInfo) {
    const uint32_t class_and_label = ValueOf<wire::Be32>(control);
    flow.traffic_class = static_cast<uint8_t>(class_and_label >> 20);
    constexpr uint32_t kFlowLabelMask = 0xfffff;
    flow.flow_label = class_and_label & kFlowLabelMask;
  } else if (control.cmsg_type == IPV6_HOPLIMIT) {
    flow.hop_limit = static_cast<uint8_t>(ValueOf<int>(control));
  }
}

std::array<uint32_t, SK_MEMINFO_VARS> MemInfoOf(const UdpSocket& socket) {
  std::array<uint32_t, SK_MEMINFO_VARS> values{};
  socklen_t size = sizeof values;
  getsockopt(socket.fd(), SOL_SOCKET, SO_MEMINFO, values.data(), &size);
  return values;
}

}  // namespace

UdpReceiver::UdpReceiver(int interface, bool is_first) : socket_(interface) {
  for (const int option : {IP_PKTINFO, IP_RECVTOS, IP_RECVTTL}) socket_.Set(IPPROTO_IP, option, 1);
  socket_.Set(IPPROTO_IP, IP_MULTICAST_ALL, int{is_first});
  if (socket_.has_ipv6()) {
    for (const int option : {IPV6_RECVPKTINFO, kIpv6FlowInfo, IPV6_RECVHOPLIMIT}) {
      socket_.Set(IPPROTO_IPV6, option, 1);
    }
    socket_.Set(IPPROTO_IPV6, IPV6_MULTICAST_ALL, int{is_first});
  }
  socket_.TrySet(IPPROTO_UDP, UDP_GRO, 1);
  SetBufferSize(socket_.fd(), SO_RCVBUF, kBufferBytes);
  buffer_bytes_ = MemInfoOf(socket_)[SK_MEMINFO_RCVBUF];

  // The first socket sets SO_REUSEPORT only after it has bound, so that a second daemon is refused.
  if (is_first) socket_.BindToRocePort();
  socket_.Set(SOL_SOCKET, SO_REUSEPORT, 1);
  if (!is_first) socket_.BindToRocePort();
  for (size_t i = 0; i < kBatch; ++i) Prepare(i);
}

void UdpReceiver::Prepare(size_t index) {
  Slot& slot = (*slots_)[index];
  slot.vector = {slot.bytes.data(), slot.bytes.size()};
  headers_[index].msg_hdr = {.msg_name = &slot.from,
                             .msg_namelen = sizeof slot.from,
                             .msg_iov = &slot.vector,
                             .msg_iovlen = 1,
                             .msg_control = slot.control.data(),
                             .msg_controllen = slot.control.size()};
}

UdpReceiver::Arrival UdpReceiver::Read(size_t index) {
  Slot& slot = (*slots_)[index];
  msghdr& header = headers_[index].msg_hdr;
  Arrival arrival{
      .flow = {.source = SourceOf(slot.from), .source_port = ntohs(slot.from.sin6_port)},
      .payloads = Bytes(slot.bytes).first(headers_[index].msg_len),
      .segment_size = headers_[index].msg_len};
  for (cmsghdr* control = CMSG_FIRSTHDR(&header); control != nullptr;
       control = CMSG_NXTHDR(&header, control)) {
    if (control->cmsg_level == IPPROTO_IP) {
      ReadIpv4Control(*control, arrival.flow);
    } else if (control->cmsg_level == IPPROTO_IPV6) {
      ReadIpv6Control(*control, arrival.flow);
    } else if (control->cmsg_level == IPPROTO_UDP && control->cmsg_type == UDP_GRO) {
      arrival.segment_size = ValueOf<int>(*control);
    }
  }
  return arrival;
}

std::span<const UdpReceiver::Arrival> UdpReceiver::Receive() {
  const int count = recvmmsg(fd(), headers_.data(), static_cast<unsigned>(batch_), 0, nullptr);
  drained_ = std::cmp_less(count, batch_);
  if (count <= 0) return {};
  size_t bytes = 1;
  for (int i = 0; i < count; ++i) {
    arrivals_[i] = Read(i);
    bytes += arrivals_[i].payloads.size();
    Prepare(i);
  }
  batch_ = std::clamp<size_t>(kBatchBytes * count / bytes, 2, kBatch);
  return std::span(arrivals_).first(count);
}

uint64_t UdpReceiver::TakeOverruns() {
  const uint32_t total = MemInfoOf(socket_)[SK_MEMINFO_DROPS];
  return total - std::exchange(overruns_, total);
}

}  // namespace verbsd::datapath
