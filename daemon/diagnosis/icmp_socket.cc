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
  if (source.ip.is_v4()) {
    set(IPPROTO_IP, IP_RECVERR, 1);
    set(IPPROTO_IP, IP_MTU_DISCOVER, IP_PMTUDISC_PROBE);
  } else {
    set(IPPROTO_IPV6, IPV6_RECVERR, 1);
    set(IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_PROBE);
    set(IPPROTO_IPV6, IPV6_DONTFRAG, 1);
  }
  if (interface != 0) set(SOL_SOCKET, SO_BINDTOIFINDEX, interface);
  source.port = 0;
  const sockaddr_in6 any = source.ToSockaddr();
  CheckCall(bind(udp.get(), reinterpret_cast<const sockaddr*>(&any), sizeof any), kDoing);
  return udp;
}

// IPv4's codes for a filter share their errno with an unreachable host (RFC 1812 5.2.7.1).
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

IcmpSocket::IcmpSocket(EventLoop& loop, const SocketAddress& source, const SocketAddress& peer,
                       int interface, std::function<void(const Notice&)> handler)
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
  for (;;) {
    sockaddr_in6 destination{};
    std::array<uint8_t, 8> quoted{};
    iovec vector{quoted.data(), quoted.size()};
    alignas(cmsghdr) std::array<uint8_t, 128> control{};
    msghdr message{&destination, sizeof destination, &vector, 1, control.data(), control.size()};
    const ssize_t size = recvmsg(socket_.get(), &message, MSG_ERRQUEUE);
    if (size < 0) break;
    // The socket has asked for no other control message, so the error is the first.
    Bytes data = Bytes(control).subspan(CMSG_LEN(0));
    const auto error = Take<sock_extended_err>(data);
    const auto offender = SocketAddress::From(Take<sockaddr_in6>(data));
    handler_({ntohs(destination.sin6_port), ReplyFor(error), offender && offender->ip == peer_.ip,
              Bytes(quoted).first(size)});
  }
  // An error for which the queue had no room would otherwise keep the socket ready.
  int pending = 0;
  socklen_t size = sizeof pending;
  getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &pending, &size);
}

}  // namespace verbsd::daemon
