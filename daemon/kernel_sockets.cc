#include "daemon/kernel_sockets.h"

#include <linux/filter.h>
#include <netinet/udp.h>

#include "daemon/socket_address.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::daemon {
namespace {

void SetOption(const UniqueFd& socket, int level, int option, const auto& value,
               const char* doing) {
  CheckCall(setsockopt(socket.get(), level, option, &value, sizeof value), doing);
}

}  // namespace

UniqueFd HoldRocePort(int interface) {
  constexpr const char* kDoing =
      "holding UDP port 4791 (is rxe or another verbsd on the interface?)";
  SocketAddress any{.port = wire::kRocePort};
  UniqueFd holder(socket(AF_INET6, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (holder) {
    SetOption(holder, IPPROTO_IPV6, IPV6_V6ONLY, 0, kDoing);
    SetOption(holder, IPPROTO_UDP, UDP_NO_CHECK6_RX, 1, kDoing);
  } else {
    holder = UniqueFd(CheckCall(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), kDoing));
    any.ip = wire::IpAddress::FromV4({});
  }
  sock_filter drop_all{BPF_RET | BPF_K, 0, 0, 0};
  SetOption(holder, SOL_SOCKET, SO_ATTACH_FILTER, sock_fprog{1, &drop_all}, kDoing);
  SetOption(holder, SOL_SOCKET, SO_BINDTOIFINDEX, interface, kDoing);
  const sockaddr_in6 address = any.ToSockaddr();
  CheckCall(bind(holder.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
            kDoing);
  return holder;
}

UniqueFd JoinMulticastGroup(int interface, const wire::IpAddress& group) {
  constexpr const char* kDoing = "joining a multicast group";
  UniqueFd member(CheckCall(socket(FamilyOf(group), SOCK_DGRAM | SOCK_CLOEXEC, 0), kDoing));
  group_req request{.gr_interface = static_cast<uint32_t>(interface)};
  const sockaddr_in6 address = SocketAddress{group}.ToSockaddr();
  std::memcpy(&request.gr_group, &address, sizeof address);
  SetOption(member, group.is_v4() ? IPPROTO_IP : IPPROTO_IPV6, MCAST_JOIN_GROUP, request, kDoing);
  return member;
}

}  // namespace verbsd::daemon
