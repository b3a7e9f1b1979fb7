#include "datapath/link/socket/udp_sender.h"

#include <netinet/udp.h>

namespace verbsd::datapath {
namespace {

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

// The source port is the socket's, so the QPs to one host can share a run.
void UdpSender::Open(const wire::Flow& flow, roce::Peer* peer, bool gso) {
  peer_ = peer;
  if (gso == gso_ && flow.destination == flow_.destination && flow.source == flow_.source &&
      flow.traffic_class == flow_.traffic_class && flow.hop_limit == flow_.hop_limit &&
      (flow.flow_label == flow_.flow_label || flow.destination.is_v4() || !flow_labels_allowed_)) {
    return;
  }
  run_is_open_ = false;
  flow_ = flow;
  gso_ = gso;
}

bool UdpSender::FitsLastRun(size_t size) const {
  if (!run_is_open_) return false;
  const Run& run = runs_.back();
  return size <= run.segment_size && run.segments < kMaxSegments &&
         run.payloads.iov_len + size <= kMaxRunBytes;
}

MutableBytes UdpSender::Reserve(size_t size) {
  const bool fits = FitsLastRun(size);
  if (fits && !gso_ && peer_ != nullptr && peer_ != outcome_.unproven_peer.get()) {
    outcome_.unproven_flow = flow_;
    outcome_.unproven_peer = peer_->shared_from_this();
  }
  extends_run_ = fits && gso_;
  if (!extends_run_ && (used_ >= kEnoughBytes || runs_.size() == kMaxRuns)) {
    Send();
    run_is_overflow_ = true;
  }
  reserved_ = size;
  return MutableBytes(buffer_).subspan(used_, size);
}

wire::Icrc UdpSender::IcrcFor(size_t size) const {
  wire::Flow flow = flow_;
  flow.source_port = port_;
  wire::HeaderBuffer headers;
  return wire::Icrc(wire::EmitDatagramHeaders(flow, size, headers));
}

void UdpSender::Commit() {
  const MutableBytes payload = MutableBytes(buffer_).subspan(used_, reserved_);
  if (!extends_run_) runs_.push_back({flow_, {payload.data(), 0}, payload.size()});
  Run& run = runs_.back();
  run_is_open_ = payload.size() == run.segment_size;
  if (!extends_run_ || !run_is_open_) icrc_ = IcrcFor(payload.size());
  icrc_.Seal(payload, run.segments++);
  run.payloads.iov_len += payload.size();
  used_ += payload.size();
}

void UdpSender::CommitCorrupted() {
  Commit();
  buffer_[used_ - 1] ^= 1;
}

// A burst seldom fills its runs exactly. What is left over would cost a pass through the kernel of
// its own, so it waits for the next burst to fill it up.
UdpSender::Outcome UdpSender::Flush(bool more) {
  const bool waits = std::exchange(run_is_overflow_, false) && more && run_is_open_;
  if (!waits && !runs_.empty()) Send();
  return std::exchange(outcome_, {});
}

msghdr UdpSender::MakeHeader(Run& run, Addressing& addressing) const {
  const wire::Flow& flow = run.flow;
  addressing = {};
  msghdr header{.msg_name = &addressing.to,
                .msg_namelen = sizeof addressing.to,
                .msg_iov = &run.payloads,
                .msg_iovlen = 1,
                .msg_control = addressing.control.data()};
  if (flow.destination.is_v4()) {
    const sockaddr_in to{AF_INET, htons(wire::kRocePort),
                         std::bit_cast<in_addr>(flow.destination.v4())};
    std::memcpy(&addressing.to, &to, sizeof to);
    AddControl(header, IPPROTO_IP, IP_PKTINFO,
               in_pktinfo{.ipi_spec_dst = std::bit_cast<in_addr>(flow.source.v4())});
    AddControl(header, IPPROTO_IP, IP_TOS, int{flow.traffic_class});
    AddControl(header, IPPROTO_IP, IP_TTL, int{flow.hop_limit});
  } else {
    addressing.to = {AF_INET6, htons(wire::kRocePort), 0,
                     std::bit_cast<in6_addr>(flow.destination)};
    AddControl(header, IPPROTO_IPV6, IPV6_PKTINFO,
               in6_pktinfo{.ipi6_addr = std::bit_cast<in6_addr>(flow.source)});
    AddControl(header, IPPROTO_IPV6, IPV6_TCLASS, int{flow.traffic_class});
    AddControl(header, IPPROTO_IPV6, IPV6_HOPLIMIT, int{flow.hop_limit});
    if (flow.flow_label != 0 && flow_labels_allowed_) {
      AddControl(header, IPPROTO_IPV6, kIpv6FlowInfo, htonl(flow.flow_label));
    }
  }
  if (run.segments > 1) {
    AddControl(header, IPPROTO_UDP, UDP_SEGMENT, static_cast<uint16_t>(run.segment_size));
  }
  return header;
}

void UdpSender::Send() {
  std::array<mmsghdr, kMaxRuns> headers;
  std::array<Addressing, kMaxRuns> addressing;
  const auto make_headers = [&] {
    for (size_t i = 0; i < runs_.size(); ++i) {
      headers[i].msg_hdr = MakeHeader(runs_[i], addressing[i]);
    }
  };
  make_headers();

  bool reopened = false;
  for (size_t next = 0; next < runs_.size();) {
    const int sent =
        sendmmsg(socket_.fd(), &headers[next], static_cast<unsigned>(runs_.size() - next), 0);
    for (int i = 0; i < sent; ++i, ++next) {
      if (runs_[next].segments > 1) outcome_.gso_segments += runs_[next].segments;
    }
    if (sent > 0) continue;

    // While any program leases a flow label for itself, the kernel refuses labels without a lease.
    // The ICRC does not cover them, so they can be left out.
    const int error = errno;
    const Run& refused = runs_[next];
    if (error == EINVAL && refused.flow.flow_label != 0 &&
        std::exchange(flow_labels_allowed_, false)) {
      make_headers();
      continue;
    }
    if (error == EAGAIN && !std::exchange(reopened, true) && TryReopenOnSamePort()) continue;
    outcome_.failed += refused.segments;
    ++next;
  }
  runs_.clear();
  used_ = 0;
  run_is_open_ = false;
}

}  // namespace verbsd::datapath
