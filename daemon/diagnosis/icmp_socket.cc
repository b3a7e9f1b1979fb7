#include "daemon/diagnosis/icmp_socket.h"

#include <linux/errqueue.h>
#include <netinet/ip_icmp.h>

namespace verbsd::daemon {
namespace {

UniqueFd OpenErrorSocket(SocketAddress source, int interface) {
  constexpr const char* kDoing = "opening a socket for probes";
  UniqueFd udp(
      CheckCall(socket(FamilyOf(source.ip), SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0), kDoing));
  const auto set = [&](int level, int option, int value) {
    CheckCall(setsockopt(udp.get(), level, option, &value, sizeof value), kDoing);
  };
  CheckCall(QueueIcmpErrors(udp, source.ip) ? 0 : -1, kDoing);
  if (source.ip.is_v4()) {
    set(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE);
  } else {
    set(IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_PROBE);
    set(IPPROTO_IPV6, IPV6_DONTFRAG, 1);
  }
  if (interface != 0) set(SOL_SOCKET, SO_BINDTOIFINDEX, interface);
  source.port = 0;
  const sockaddr_in6 any = source.ToSockaddr();
  CheckCall(bind(udp.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any), kDoing);
  return udp;
}

// IPv4's codes for a filter share their errno with an unreachable host.
PortReply ReplyFor(const sock_extended_err& error) {
  const bool is_filtered = error.ee_origin == SO_EE_ORIGIN_ICMP &&
                           error.ee_type == ICMP_DEST_UNREACH &&
                           (error.ee_code == ICMP_NET_ANO || error.ee_code == ICMP_HOST_ANO ||
                            error.ee_code == ICMP_PKT_FILTERED);
  if (is_filtered || error.ee_errno == EACCES) return PortReply::kProhibited;
  if (error.ee_errno == ECONNREFUSED) return PortReply::kRefused;
  return error.ee_errno == EMSGSIZE ? PortReply::kNone : PortReply::kUnreachable;
}

}  // namespace

bool QueueIcmpErrors(const UniqueFd& socket, const wire::IpAddress& peer) {
  const int on = 1;
  return (peer.is_v4() ? setsockopt(socket.get(), IPPROTO_IP, IP_RECVERR, &on, sizeof on)
                       : setsockopt(socket.get(), IPPROTO_IPV6, IPV6_RECVERR, &on, sizeof on)) == 0;
}

std::optional<IcmpError> TakeIcmpError(const UniqueFd& socket) {
  sockaddr_in6 destination{};
  uint32_t word = 0;
  iovec vector{&word, sizeof word};
  alignas(cmsghdr) std::array<uint8_t, 128> control{};
  msghdr message{&destination, sizeof destination, &vector, 1, control.data(), control.size()};
  const ssize_t size = recvmsg(socket.get(), &message, MSG_ERRQUEUE);
  if (size < 0) return std::nullopt;
  // The socket has asked for no other control message, so the error is the first.
  Bytes data = Bytes(control).subspan(CMSG_LEN(0));
  const PortReply reply = ReplyFor(Take<sock_extended_err>(data));
  const auto sender = SocketAddress::From(Take<sockaddr_in6>(data)).value_or(SocketAddress{});
  return IcmpError{ntohs(destination.sin6_port), reply, sender.ip,
                   size == sizeof word ? std::optional(word) : std::nullopt};
}

IcmpSocket::IcmpSocket(EventLoop& loop, const SocketAddress& source, const SocketAddress& peer,
                       int interface, std::function<void(const IcmpError&)> handler)
    : peer_(peer),
      handler_(std::move(handler)),
      socket_(OpenErrorSocket(source, interface)),
      watch_(loop, socket_.get(), 0, [this] { ReadErrors(); }) {}

// An error that has not been read would fail the call in place of its own result.
void IcmpSocket::Send(uint16_t port, Bytes payload) {
  ReadErrors();
  const sockaddr_in6 to = SocketAddress{peer_.ip, port, peer_.scope}.ToSockaddr();
  if (sendto(socket_.get(), payload.data(), payload.size(), 0,
             reinterpret_cast<const sockaddr*>(&to), sizeof to) >= 0) {
    return;
  }
  if (errno == EPERM) handler_({port, PortReply::kBlockedHere});
  if (errno == ENETUNREACH) handler_({port, PortReply::kUnreachable});
}

void IcmpSocket::ReadErrors() {
  while (const std::optional<IcmpError> error = TakeIcmpError(socket_)) handler_(*error);
  // An error for which the queue had no room would otherwise keep the socket ready.
  int pending = 0;
  socklen_t size = sizeof pending;
  getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &pending, &size);
}

}  // namespace verbsd::daemon
