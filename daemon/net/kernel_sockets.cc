#include "daemon/net/kernel_sockets.h"

#include "daemon/net/socket_address.h"

namespace verbsd::daemon {

datapath::UdpSocket HoldRocePort(int interface) {
  datapath::UdpSocket holder(interface);
  holder.RefuseAll();
  holder.BindToRocePort();
  return holder;
}

UniqueFd JoinMulticastGroup(int interface, const wire::IpAddress& group) {
  constexpr const char* kDoing = "joining a multicast group";
  UniqueFd member(CheckCall(socket(FamilyOf(group), SOCK_DGRAM | SOCK_CLOEXEC, 0), kDoing));
  group_req request{.gr_interface = static_cast<uint32_t>(interface)};
  const sockaddr_in6 address = SocketAddress{group}.ToSockaddr();
  std::memcpy(&request.gr_group, &address, sizeof address);
  const int level = group.is_v4() ? IPPROTO_IP : IPPROTO_IPV6;
  CheckCall(setsockopt(member.get(), level, MCAST_JOIN_GROUP, &request, sizeof request), kDoing);
  return member;
}

}  // namespace verbsd::daemon
