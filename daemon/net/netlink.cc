#include "daemon/net/netlink.h"

#include <linux/if_arp.h>
#include <netlink/msg.h>
#include <netlink/route/addr.h>
#include <netlink/route/link.h>
#include <netlink/route/neighbour.h>

#include <functional>
#include <map>
#include <stdexcept>

#include <absl/strings/str_cat.h>

#include "daemon/net/socket_address.h"
#include "datapath/os/posix.h"
#include "protocol/verbs/limits.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::daemon {
namespace {

using MessageVisitor = std::function<void(nl_msg*)>;

// Returns zero, or a negative libnl error.
int ReceiveMessages(nl_sock* socket, MessageVisitor visit) {
  const auto call = [](nl_msg* message, void* visitor) -> int {
    (*static_cast<MessageVisitor*>(visitor))(message);
    return NL_OK;
  };
  nl_socket_modify_cb(socket, NL_CB_VALID, NL_CB_CUSTOM, call, &visit);
  return nl_recvmsgs_default(socket);
}

// Returns a visitor that has libnl parse each message, and passes the object to `visit`.
template <typename Object>
MessageVisitor ParseAs(std::function<void(Object*)> visit) {
  const auto call = [](nl_object* object, void* visitor) {
    (*static_cast<decltype(visit)*>(visitor))(reinterpret_cast<Object*>(object));
  };
  return [=](nl_msg* message) mutable { nl_msg_parse(message, call, &visit); };
}

// Sends a request, and visits its replies. libnl's caches would dump a whole table for one lookup,
// and they keep the stale part of an interrupted dump.
int Query(nl_sock* socket, int type, int flags, auto header,
          std::initializer_list<std::pair<int, Bytes>> attributes, const MessageVisitor& visit) {
  const std::unique_ptr<nl_msg, void (*)(nl_msg*)> request(nlmsg_alloc_simple(type, flags),
                                                           nlmsg_free);
  if (!request) throw std::bad_alloc();
  nlmsg_append(request.get(), &header, sizeof header, NLMSG_ALIGNTO);
  for (const auto& [attribute, value] : attributes) {
    nla_put(request.get(), attribute, static_cast<int>(value.size()), value.data());
  }
  const int sent = nl_send_auto(socket, request.get());
  return sent < 0 ? sent : ReceiveMessages(socket, visit);
}

nl_sock* OpenSocket() {
  nl_sock* socket = nl_socket_alloc();
  if (socket == nullptr) throw std::bad_alloc();
  if (const int error = nl_connect(socket, NETLINK_ROUTE)) {
    nl_socket_free(socket);
    throw std::runtime_error(absl::StrCat("cannot open netlink: ", nl_geterror(error)));
  }
  return socket;
}

Bytes BytesOf(const wire::IpAddress& ip) { return Bytes(ip.bytes).last(ip.is_v4() ? 4 : 16); }

Bytes BytesOf(const nl_addr* address) {
  if (address == nullptr) return {};
  return {static_cast<uint8_t*>(nl_addr_get_binary_addr(address)), nl_addr_get_len(address)};
}

std::optional<wire::IpAddress> ToIpAddress(Bytes bytes) {
  if (bytes.size() == 4) return wire::IpAddress::FromV4(Take<wire::Ipv4Bytes>(bytes));
  return bytes.size() == 16 ? std::optional(Take<wire::IpAddress>(bytes)) : std::nullopt;
}

std::optional<wire::MacAddress> ToMacAddress(Bytes bytes) {
  return bytes.size() == ETH_ALEN ? std::optional(Take<wire::MacAddress>(bytes)) : std::nullopt;
}

NetdevInfo ToNetdevInfo(rtnl_link* link) {
  constexpr unsigned kUp = IFF_UP | IFF_LOWER_UP;
  return {.index = rtnl_link_get_ifindex(link),
          .name = std::string(absl::NullSafeStringView(rtnl_link_get_name(link))),
          .up = (rtnl_link_get_flags(link) & kUp) == kUp,
          .loopback = rtnl_link_get_arptype(link) == ARPHRD_LOOPBACK,
          .ethernet = rtnl_link_get_arptype(link) == ARPHRD_ETHER,
          .master = rtnl_link_get_master(link),
          .mtu = rtnl_link_get_mtu(link),
          .mac = ToMacAddress(BytesOf(rtnl_link_get_addr(link))).value_or(wire::MacAddress{})};
}

// rtnl_route_parse in libnl 3.7 rejects a route with an encapsulation that it does not implement.
Bytes RouteAttribute(nl_msg* route, int type) {
  const nlattr* attribute = nlmsg_find_attr(nlmsg_hdr(route), sizeof(rtmsg), type);
  if (attribute == nullptr) return {};
  return {static_cast<uint8_t*>(nla_data(attribute)), static_cast<size_t>(nla_len(attribute))};
}

// RTA_VIA holds a gateway of the other IP version, behind its family (RFC 8950).
std::optional<wire::IpAddress> GatewayOf(nl_msg* route) {
  const Bytes via = RouteAttribute(route, RTA_VIA);
  return ToIpAddress(via.empty() ? RouteAttribute(route, RTA_GATEWAY)
                                 : via.subspan(sizeof(sa_family_t)));
}

// Sorts the IPv4 addresses of running Ethernet interfaces by subnet, to find their siblings.
class Subnets {
 public:
  void Add(NetdevInfo& netdev, const wire::IpAddress& address, int prefix_length) {
    if (!address.is_v4() || !netdev.ethernet || !netdev.up) return;
    const uint64_t number = std::bit_cast<wire::Be32>(address.v4());
    subnets_[{netdev.master, prefix_length, number >> (32 - prefix_length)}][&netdev].push_back(
        address);
  }

  void AssignSiblings() const {
    for (const auto& [subnet, members] : subnets_) {
      for (const auto& member : members) AssignSiblings(*member.first, members);
    }
  }

 private:
  using Members = std::map<NetdevInfo*, std::vector<wire::IpAddress>>;

  static void AssignSiblings(NetdevInfo& netdev, const Members& members) {
    for (const auto& [other, addresses] : members) {
      if (other == &netdev) continue;
      for (const wire::IpAddress& address : addresses) {
        if (netdev.siblings.size() == verbs::kGidTableSize) return;
        netdev.siblings.push_back({other->name, address});
      }
    }
  }

  std::map<std::tuple<int, int, uint64_t>, Members> subnets_;
};

}  // namespace

Netlink::Netlink()
    : queries_(OpenSocket(), nl_socket_free), changes_(OpenSocket(), nl_socket_free) {
  nl_socket_disable_auto_ack(queries_.get());  // Every query gets a reply or an error anyway.
  nl_socket_disable_seq_check(changes_.get());
  nl_socket_set_nonblocking(changes_.get());
  nl_socket_add_memberships(changes_.get(), RTNLGRP_LINK, RTNLGRP_NEIGH, RTNLGRP_IPV4_IFADDR,
                            RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV4_RULE, RTNLGRP_IPV6_IFADDR,
                            RTNLGRP_IPV6_ROUTE, RTNLGRP_IPV6_RULE, 0);
}

int Netlink::changes_fd() const { return nl_socket_get_fd(changes_.get()); }

Netlink::Changes Netlink::TakeChanges() {
  Changes changes;
  const auto add_neighbour = ParseAs<rtnl_neigh>([&](rtnl_neigh* neighbour) {
    const auto address = ToIpAddress(BytesOf(rtnl_neigh_get_dst(neighbour)));
    if (address) changes.neighbours.emplace_back(rtnl_neigh_get_ifindex(neighbour), *address);
  });
  const int result = ReceiveMessages(changes_.get(), [&](nl_msg* message) {
    const int type = nlmsg_hdr(message)->nlmsg_type;
    if (type == RTM_NEWNEIGH || type == RTM_DELNEIGH) {
      add_neighbour(message);
    } else if (type == RTM_NEWROUTE || type == RTM_DELROUTE || type == RTM_NEWRULE ||
               type == RTM_DELRULE) {
      changes.routes = true;
    } else if (type != RTM_GETNEIGH) {
      changes.interfaces = true;
    }
  });
  // An error means that the socket overflowed, so anything may have changed.
  if (result < 0 && result != -NLE_AGAIN) changes.interfaces = changes.routes = true;
  return changes;
}

std::vector<NetdevInfo> Netlink::Netdevs() {
  std::vector<NetdevInfo> netdevs;
  Subnets subnets;
  const auto add_link = [&](rtnl_link* link) { netdevs.push_back(ToNetdevInfo(link)); };
  const auto add_addr = [&](rtnl_addr* entry) {
    const int index = rtnl_addr_get_ifindex(entry);
    const auto netdev = std::ranges::find(netdevs, index, &NetdevInfo::index);
    const auto address = ToIpAddress(BytesOf(rtnl_addr_get_local(entry)));
    if (!address || netdev == netdevs.end()) return;
    netdev->addresses.push_back(*address);
    subnets.Add(*netdev, *address, rtnl_addr_get_prefixlen(entry));
  };
  nl_sock* socket = queries_.get();
  int error = 0;
  do {
    netdevs.clear();
    subnets = {};
    error = Query(socket, RTM_GETLINK, NLM_F_DUMP, ifinfomsg{}, {}, ParseAs<rtnl_link>(add_link));
    if (error != 0) continue;
    error = Query(socket, RTM_GETADDR, NLM_F_DUMP, ifaddrmsg{}, {}, ParseAs<rtnl_addr>(add_addr));
  } while (error == -NLE_DUMP_INTR);
  if (error != 0)
    throw std::runtime_error(absl::StrCat("cannot list interfaces: ", nl_geterror(error)));
  subnets.AssignSiblings();
  return netdevs;
}

std::optional<Route> Netlink::FindRoute(const wire::IpAddress& destination, int interface,
                                        const wire::IpAddress& source) {
  std::optional<Route> route;
  const auto read_reply = [&](nl_msg* reply) {
    Bytes output_interface = RouteAttribute(reply, RTA_OIF);
    route = {output_interface.empty() ? 0 : Take<int>(output_interface),
             GatewayOf(reply).value_or(destination),
             ToIpAddress(RouteAttribute(reply, RTA_PREFSRC)).value_or(wire::IpAddress{})};
  };
  const Bytes to = BytesOf(destination);
  const auto bits = static_cast<uint8_t>(8 * to.size());
  const rtmsg header{.rtm_family = static_cast<uint8_t>(FamilyOf(destination)),
                     .rtm_dst_len = bits,
                     .rtm_src_len = bits};
  Query(queries_.get(), RTM_GETROUTE, 0, header,
        {{RTA_DST, to},
         {RTA_SRC, Bytes(source.bytes).last(to.size())},
         {RTA_OIF, AsBytes(interface)}},
        read_reply);
  // Given a source, IPv6 takes the interface only as a preference.
  const bool strayed = route && interface != 0 && route->interface != interface;
  return strayed && !source.is_unspecified() ? FindRoute(destination, interface) : route;
}

Neighbour Netlink::FindNeighbour(int interface, const wire::IpAddress& address) {
  Neighbour found;
  // The kernel reports a link-layer address only while it is usable.
  const auto read_reply = ParseAs<rtnl_neigh>([&](rtnl_neigh* neighbour) {
    const int state = rtnl_neigh_get_state(neighbour);
    found = {ToMacAddress(BytesOf(rtnl_neigh_get_lladdr(neighbour))),
             state == NUD_NONE || state == NUD_STALE || state == NUD_FAILED};
  });
  const ndmsg header{.ndm_family = static_cast<uint8_t>(FamilyOf(address)),
                     .ndm_ifindex = interface};
  Query(queries_.get(), RTM_GETNEIGH, 0, header, {{NDA_DST, BytesOf(address)}}, read_reply);
  return found;
}

// Any packet that the host's firewall lets out triggers resolution. Requesting it through netlink
// would need CAP_NET_ADMIN, and would turn an administrator's permanent entry into a dynamic one.
// An echo request needs CAP_NET_RAW. The RoCE port comes last, since a peer counts a bad packet.
void Netlink::Solicit(int interface, const wire::IpAddress& source,
                      const wire::IpAddress& address) {
  constexpr uint16_t kDiscardPort = 9;
  // The kernel fills in the checksum only for ICMPv6.
  constexpr std::array<uint8_t, 8> kEcho{8, 0, 0xf7, 0xff}, kEcho6{128};
  const auto try_send = [&](int type, int protocol, uint16_t port, Bytes payload) {
    const UniqueFd probe(socket(FamilyOf(address), type | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol));
    setsockopt(probe.get(), SOL_SOCKET, SO_BINDTOIFINDEX, &interface, sizeof interface);
    // The neighbour may be on the link only in the source's own routing table.
    const sockaddr_in6 from =
        SocketAddress{source, 0, static_cast<uint32_t>(interface)}.ToSockaddr();
    if (source.is_v4() == address.is_v4()) {
      (void)bind(probe.get(), reinterpret_cast<const sockaddr*>(&from), sizeof from);
    }
    const sockaddr_in6 to =
        SocketAddress{address, port, static_cast<uint32_t>(interface)}.ToSockaddr();
    return sendto(probe.get(), payload.data(), payload.size(), 0,
                  reinterpret_cast<const sockaddr*>(&to), sizeof to) >= 0;
  };
  const bool v4 = address.is_v4();
  if (try_send(SOCK_DGRAM, IPPROTO_UDP, kDiscardPort, {})) return;
  if (try_send(SOCK_RAW, v4 ? int{IPPROTO_ICMP} : IPPROTO_ICMPV6, 0, v4 ? kEcho : kEcho6)) return;
  try_send(SOCK_DGRAM, IPPROTO_UDP, wire::kRocePort, {});
}

}  // namespace verbsd::daemon
