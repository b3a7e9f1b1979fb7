#include "daemon/net/netlink.h"

#include <linux/if_arp.h>
#include <netlink/msg.h>
#include <netlink/netlink.h>

#include <cstring>
#include <functional>
#include <stdexcept>

#include <absl/strings/str_cat.h>

#include "daemon/net/socket_address.h"
#include "datapath/os/posix.h"

namespace verbsd::daemon {
namespace {

using Visitor = std::function<void(nlmsghdr*)>;

constexpr uint16_t kDiscardPort = 9;

// One message of the kernel's: a fixed header, then attributes.
template <typename Header>
struct Parsed {
  explicit Parsed(nlmsghdr* raw) : message(raw), header(*static_cast<Header*>(nlmsg_data(raw))) {}

  nlattr* Find(int type) const { return nlmsg_find_attr(message, sizeof(Header), type); }

  template <typename T>
  std::optional<T> Get(int type) const {
    const nlattr* attribute = Find(type);
    if (attribute == nullptr || nla_len(attribute) != sizeof(T)) return std::nullopt;
    T value;
    std::memcpy(&value, nla_data(attribute), sizeof value);
    return value;
  }

  std::optional<wire::IpAddress> Address(int type) const {
    if (const auto v4 = Get<wire::Ipv4Bytes>(type)) return wire::IpAddress::FromV4(*v4);
    return Get<wire::IpAddress>(type);
  }

  nlmsghdr* message;
  const Header& header;
};

class Query {
 public:
  template <typename Header>
  Query(int type, int flags, Header header)
      : message_(nlmsg_alloc_simple(type, flags), nlmsg_free) {
    if (!message_) throw std::bad_alloc();
    nlmsg_append(message_.get(), &header, sizeof header, NLMSG_ALIGNTO);
  }

  Query& With(int type, const wire::IpAddress& address) {
    const Bytes bytes = Bytes(address.bytes).last(address.is_v4() ? 4 : 16);
    nla_put(message_.get(), type, static_cast<int>(bytes.size()), bytes.data());
    return *this;
  }

  Query& With(int type, int value) {
    nla_put_s32(message_.get(), type, value);
    return *this;
  }

  // Returns zero, or a negative libnl error.
  int Ask(nl_sock* socket, Visitor visit) {
    SetVisitor(socket, visit);
    const int sent = nl_send_auto(socket, message_.get());
    return sent < 0 ? sent : nl_recvmsgs_default(socket);
  }

  static void SetVisitor(nl_sock* socket, Visitor& visit) {
    const auto call = [](nl_msg* message, void* visitor) -> int {
      (*static_cast<Visitor*>(visitor))(nlmsg_hdr(message));
      return NL_OK;
    };
    nl_socket_modify_cb(socket, NL_CB_VALID, NL_CB_CUSTOM, call, &visit);
  }

 private:
  std::unique_ptr<nl_msg, void (*)(nl_msg*)> message_;
};

nl_sock* OpenSocket() {
  nl_sock* socket = nl_socket_alloc();
  if (socket == nullptr) throw std::bad_alloc();
  if (const int error = nl_connect(socket, NETLINK_ROUTE)) {
    nl_socket_free(socket);
    throw std::runtime_error(absl::StrCat("cannot open netlink: ", nl_geterror(error)));
  }
  return socket;
}

NetdevInfo ParseLink(const Parsed<ifinfomsg>& link) {
  constexpr unsigned kUp = IFF_UP | IFF_LOWER_UP;
  const nlattr* name = link.Find(IFLA_IFNAME);
  return {.index = link.header.ifi_index,
          .name = name != nullptr ? nla_get_string(name) : "",
          .up = (link.header.ifi_flags & kUp) == kUp,
          .loopback = link.header.ifi_type == ARPHRD_LOOPBACK,
          .ethernet = link.header.ifi_type == ARPHRD_ETHER,
          .mtu = link.Get<uint32_t>(IFLA_MTU).value_or(0),
          .mac = link.Get<wire::MacAddress>(IFLA_ADDRESS).value_or(wire::MacAddress{})};
}

uint8_t Family(const wire::IpAddress& address) { return static_cast<uint8_t>(FamilyOf(address)); }

}  // namespace

void Netlink::Closer::operator()(nl_sock* socket) const { nl_socket_free(socket); }

Netlink::Netlink() : queries_(OpenSocket()), changes_(OpenSocket()) {
  nl_socket_disable_auto_ack(queries_.get());  // Every query has an answer or an error.
  nl_socket_disable_seq_check(changes_.get());
  nl_socket_set_nonblocking(changes_.get());
  nl_socket_add_memberships(changes_.get(), RTNLGRP_LINK, RTNLGRP_NEIGH, RTNLGRP_IPV4_IFADDR,
                            RTNLGRP_IPV4_ROUTE, RTNLGRP_IPV6_IFADDR, RTNLGRP_IPV6_ROUTE, 0);
}

int Netlink::changes_fd() const { return nl_socket_get_fd(changes_.get()); }

Netlink::Changes Netlink::TakeChanges() {
  Changes changes;
  Visitor note = [&](nlmsghdr* message) {
    const int type = message->nlmsg_type;
    if (type == RTM_NEWNEIGH) {
      const Parsed<ndmsg> neighbour(message);
      if (const auto address = neighbour.Address(NDA_DST)) {
        changes.neighbours.emplace_back(neighbour.header.ndm_ifindex, *address);
      }
    } else if (type == RTM_NEWROUTE || type == RTM_DELROUTE) {
      changes.routes = true;
    } else if (type != RTM_DELNEIGH && type != RTM_GETNEIGH) {
      changes.interfaces = true;
    }
  };
  Query::SetVisitor(changes_.get(), note);
  // An error means that the socket overflowed, and anything may have changed.
  if (const int result = nl_recvmsgs_default(changes_.get()); result < 0 && result != -NLE_AGAIN) {
    changes.interfaces = changes.routes = true;
  }
  return changes;
}

std::vector<NetdevInfo> Netlink::Netdevs() {
  std::vector<NetdevInfo> interfaces;
  const Visitor add_link = [&](nlmsghdr* message) {
    interfaces.push_back(ParseLink(Parsed<ifinfomsg>(message)));
  };
  const Visitor add_address = [&](nlmsghdr* message) {
    const Parsed<ifaddrmsg> entry(message);
    // On a point-to-point link, IFA_ADDRESS is the far end.
    const auto address = entry.Address(entry.Find(IFA_LOCAL) != nullptr ? IFA_LOCAL : IFA_ADDRESS);
    for (NetdevInfo& interface : interfaces) {
      if (address && interface.index == static_cast<int>(entry.header.ifa_index)) {
        interface.addresses.push_back(*address);
      }
    }
  };
  int result = 0;
  do {
    interfaces.clear();
    result = Query(RTM_GETLINK, NLM_F_DUMP, ifinfomsg{}).Ask(queries_.get(), add_link);
    if (result == 0)
      result = Query(RTM_GETADDR, NLM_F_DUMP, ifaddrmsg{}).Ask(queries_.get(), add_address);
  } while (result == -NLE_DUMP_INTR);
  if (result < 0)
    throw std::runtime_error(absl::StrCat("cannot list interfaces: ", nl_geterror(result)));
  return interfaces;
}

std::optional<Route> Netlink::FindRoute(const wire::IpAddress& destination, int interface) {
  std::optional<Route> route;
  const rtmsg request{.rtm_family = Family(destination),
                      .rtm_dst_len = static_cast<uint8_t>(destination.is_v4() ? 32 : 128)};
  Query(RTM_GETROUTE, 0, request)
      .With(RTA_DST, destination)
      .With(RTA_OIF, interface)
      .Ask(queries_.get(), [&](nlmsghdr* message) {
        const Parsed<rtmsg> found(message);
        route = Route{.interface = found.Get<int>(RTA_OIF).value_or(0),
                      .next_hop = found.Address(RTA_GATEWAY).value_or(destination),
                      .source = found.Address(RTA_PREFSRC).value_or(wire::IpAddress{})};
      });
  return route;
}

std::optional<wire::MacAddress> Netlink::FindNeighbour(int interface,
                                                       const wire::IpAddress& address) {
  std::optional<wire::MacAddress> mac;
  // The kernel reports a link-layer address only while it is usable.
  Query(RTM_GETNEIGH, 0, ndmsg{.ndm_family = Family(address), .ndm_ifindex = interface})
      .With(NDA_DST, address)
      .Ask(queries_.get(), [&](nlmsghdr* message) {
        mac = Parsed<ndmsg>(message).Get<wire::MacAddress>(NDA_LLADDR);
      });
  return mac;
}

// A datagram to the discard port makes the kernel do it. Asking through netlink would need
// CAP_NET_ADMIN, and would turn an administrator's permanent entry into a dynamic one.
void Netlink::Solicit(int interface, const wire::IpAddress& address) {
  const UniqueFd probe(socket(FamilyOf(address), SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  setsockopt(probe.get(), SOL_SOCKET, SO_BINDTOIFINDEX, &interface, sizeof interface);
  const sockaddr_in6 to =
      SocketAddress{address, kDiscardPort, static_cast<uint32_t>(interface)}.ToSockaddr();
  sendto(probe.get(), "", 0, 0, reinterpret_cast<const sockaddr*>(&to), sizeof to);
}

}  // namespace verbsd::daemon
