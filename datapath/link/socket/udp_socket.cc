#include "datapath/link/socket/udp_socket.h"

#include <linux/filter.h>
#include <netinet/udp.h>

#include "datapath/link/drop_in.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::datapath {

UdpSocket::UdpSocket(int interface)
    : fd_(socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)), has_ipv6_(fd_) {
  if (has_ipv6_) {
    Set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
    Set(IPPROTO_UDP, UDP_NO_CHECK6_RX, 1);  // RoCEv2 has no UDP checksum, even over IPv6.
  } else {
    fd_ = UniqueFd(CheckCall(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                             "opening a UDP socket"));
  }
  if (TrySet(SOL_SOCKET, SO_BINDTOIFINDEX, interface)) return;
  const int error = errno;
  throw std::system_error(
      error, std::generic_category(),
      error == EPERM ? "before Linux 5.7, link socket needs CAP_NET_RAW" + NameDropIn("af_packet")
                     : "binding a socket to its interface, which needs Linux 5.0");
}

// RoCEv2's source ports start at 0xC000, and the kernel's own choice starts lower.
uint16_t UdpSocket::BindToAnyPort() const {
  constexpr int kTries = 64;
  for (int tried = 0; tried < kTries; ++tried) {
    const uint16_t port = wire::EntropyPort(Random() & 0xfffff);
    if (TryBind(port)) return port;
  }
  CheckCall(TryBind(0) ? 0 : -1, "taking a UDP port");
  sockaddr_in6 address{};  // The port is in the same place in both families.
  socklen_t size = sizeof address;
  CheckCall(getsockname(fd(), reinterpret_cast<sockaddr*>(&address), &size), "reading a UDP port");
  return ntohs(address.sin6_port);
}

void UdpSocket::RefuseAll() const {
  sock_filter drop_all{BPF_RET | BPF_K, 0, 0, 0};
  Set(SOL_SOCKET, SO_ATTACH_FILTER, sock_fprog{1, &drop_all});
}

void UdpSocket::BindToRocePort() const {
  CheckCall(TryBind(wire::kRocePort) ? 0 : -1,
            "taking UDP port 4791 (is rxe or another verbsd on the interface?)");
}

bool UdpSocket::TryBind(uint16_t port) const {
  const sockaddr_in6 any{.sin6_family = has_ipv6_ ? sa_family_t{AF_INET6} : sa_family_t{AF_INET},
                         .sin6_port = htons(port)};
  return bind(fd(), reinterpret_cast<const sockaddr*>(&any), sizeof any) == 0;
}

}  // namespace verbsd::datapath
