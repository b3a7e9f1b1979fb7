#include "datapath/link/socket/udp_sender.h"

#include <netinet/udp.h>

#include "protocol/wire/icrc.h"

namespace verbsd::datapath {
namespace {

static_assert(kBurst <= 64, "a GSO send has at most 64 segments");

// The kernel treats a GSO send as one datagram. With its link header it must also fit the usual 64
// KiB limit for passing through a device unsegmented.
constexpr size_t kMaxGsoBytes = 65'400;

constexpr int kSendBufferBytes = 4 << 20;

template <Plain T>
void AddControl(msghdr& header, int level, int type, const T& value) {
  MutableBytes out(static_cast<uint8_t*>(header.msg_control) + header.msg_controllen,
                   CMSG_SPACE(sizeof value));
  header.msg_controllen += out.size();
  Put(out, cmsghdr{.cmsg_len = CMSG_LEN(sizeof value), .cmsg_level = level, .cmsg_type = type});
  Put(out, value);
}

UdpSocket SendingSocket(int interface) {
  UdpSocket socket(interface);
  // Never fragment, and leave the path's MTU to the QPs, as the other links do.
  socket.Set(IPPROTO_IP, IP_MTU_DISCOVER, int{IP_PMTUDISC_PROBE});
  socket.Set(IPPROTO_IP, IP_MULTICAST_LOOP, 0);
  if (socket.has_ipv6()) {
    socket.Set(IPPROTO_IPV6, IPV6_MTU_DISCOVER, int{IPV6_PMTUDISC_PROBE});
    socket.Set(IPPROTO_IPV6, IPV6_DONTFRAG, 1);
    socket.Set(IPPROTO_IPV6, IPV6_MULTICAST_LOOP, 0);
    socket.Set(IPPROTO_IPV6, IPV6_AUTOFLOWLABEL, 0);
  }
  SetBufferSize(socket.fd(), SO_SNDBUF, kSendBufferBytes);
  socket.RefuseAll();
  return socket;
}

}  // namespace

UdpSender::UdpSender(int interface)
    : interface_(interface), socket_(SendingSocket(interface)), port_(socket_.BindToAnyPort()) {}

// Datagrams for unresolved hosts wait for seconds in the kernel, and can fill the send buffer. A
// new socket has an empty one. If the port changes, the ICRCs of the queued datagrams are wrong.
bool UdpSender::TryReopenOnSamePort() {
  try {
    socket_ = SendingSocket(interface_);
    if (socket_.TryBind(port_)) return true;
    port_ = socket_.BindToAnyPort();
    return false;
  } catch (const std::system_error&) {
    return false;
  }
}

bool UdpSender::CanExtend(const wire::Flow& flow, size_t size) const {
  if (!extendable_) return false;
  const Message& last = messages_[message_count_ - 1];
  const size_t gso_bytes = (last.segments + 1) * (last.segment_size - flow.header_size());
  return size <= last.segment_size && flow.destination == last.flow.destination &&
         flow.source == last.flow.source && flow.traffic_class == last.flow.traffic_class &&
         flow.hop_limit == last.flow.hop_limit &&
         (flow.flow_label == last.flow.flow_label || !flow_labels_allowed_) &&
         gso_bytes <= kMaxGsoBytes;
}

void UdpSender::Begin(const wire::Flow& flow, MutableBytes datagram) {
  Message& message = messages_[message_count_++];
  message.flow = flow;
  message.first = payload_count_;
  message.segments = 0;
  message.segment_size = datagram.size();
  Extend(datagram);
}

void UdpSender::Extend(MutableBytes datagram) {
  Message& message = messages_[message_count_ - 1];
  const auto patch = [&](size_t offset, wire::Be16 value) {
    MutableBytes field = datagram.subspan(offset);
    Put(field, value);
  };
  patch(message.flow.header_size() - sizeof(wire::UdpHeader), port_);
  if (message.flow.destination.is_v4()) {
    patch(offsetof(wire::Ipv4Header, identification), static_cast<uint16_t>(message.segments));
  }
  ++message.segments;
  wire::SealIcrc(datagram);
  const MutableBytes payload = datagram.subspan(message.flow.header_size());
  payloads_[payload_count_++] = {payload.data(), payload.size()};
  extendable_ = datagram.size() == message.segment_size;
}

msghdr UdpSender::MakeHeader(Message& message) {
  const wire::Flow& flow = message.flow;
  msghdr header{.msg_name = &message.to,
                .msg_namelen = sizeof message.to,
                .msg_iov = &payloads_[message.first],
                .msg_iovlen = message.segments,
                .msg_control = message.control.data()};
  if (flow.destination.is_v4()) {
    const sockaddr_in to{AF_INET, htons(wire::kRocePort),
                         std::bit_cast<in_addr>(flow.destination.v4())};
    std::memcpy(&message.to, &to, sizeof to);
    AddControl(header, IPPROTO_IP, IP_PKTINFO,
               in_pktinfo{.ipi_spec_dst = std::bit_cast<in_addr>(flow.source.v4())});
    AddControl(header, IPPROTO_IP, IP_TOS, int{flow.traffic_class});
    AddControl(header, IPPROTO_IP, IP_TTL, int{flow.hop_limit});
  } else {
    message.to = {AF_INET6, htons(wire::kRocePort), 0, std::bit_cast<in6_addr>(flow.destination)};
    AddControl(header, IPPROTO_IPV6, IPV6_PKTINFO,
               in6_pktinfo{.ipi6_addr = std::bit_cast<in6_addr>(flow.source)});
    AddControl(header, IPPROTO_IPV6, IPV6_TCLASS, int{flow.traffic_class});
    AddControl(header, IPPROTO_IPV6, IPV6_HOPLIMIT, int{flow.hop_limit});
    if (flow.flow_label != 0 && flow_labels_allowed_) {
      AddControl(header, IPPROTO_IPV6, IPV6_FLOWINFO, htonl(flow.flow_label));
    }
  }
  if (message.segments > 1) {
    AddControl(header, IPPROTO_UDP, UDP_SEGMENT,
               static_cast<uint16_t>(message.segment_size - flow.header_size()));
  }
  return header;
}

UdpSender::Outcome UdpSender::Send() {
  std::array<mmsghdr, kBurst> headers;
  for (size_t i = 0; i < message_count_; ++i) headers[i].msg_hdr = MakeHeader(messages_[i]);

  Outcome outcome;
  bool reopened = false;
  for (size_t next = 0; next < message_count_;) {
    const int sent =
        sendmmsg(socket_.fd(), &headers[next], static_cast<unsigned>(message_count_ - next), 0);
    for (int i = 0; i < sent; ++i, ++next) {
      if (messages_[next].segments > 1) outcome.gso_segments += messages_[next].segments;
    }
    if (sent > 0) continue;

    // While any program leases a flow label for itself, the kernel refuses labels without a lease.
    // The ICRC does not cover them, so they can be left out.
    const int error = errno;
    Message& refused = messages_[next];
    if (error == EINVAL && refused.flow.flow_label != 0 &&
        std::exchange(flow_labels_allowed_, false)) {
      for (size_t i = next; i < message_count_; ++i) headers[i].msg_hdr = MakeHeader(messages_[i]);
      continue;
    }
    if (error == EAGAIN && !std::exchange(reopened, true) && TryReopenOnSamePort()) continue;
    outcome.failed += refused.segments;
    outcome.gso_failed |= refused.segments > 1 && error != EAGAIN;
    ++next;
  }
  message_count_ = payload_count_ = 0;
  extendable_ = false;
  return outcome;
}

}  // namespace verbsd::datapath
