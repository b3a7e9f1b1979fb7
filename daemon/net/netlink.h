#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "protocol/wire/ethernet.h"
#include "protocol/wire/ip_address.h"

struct nl_sock;

namespace verbsd::daemon {

// An IPv4 address of another interface in the same subnet. By default Linux answers ARP for an
// address on every interface, so packets for either interface can arrive on the other.
struct Sibling {
  std::string netdev;
  wire::IpAddress address;
};

struct NetdevInfo {
  int index = 0;
  std::string name;
  bool up = false;
  bool loopback = false;
  bool ethernet = false;
  int master = 0;  // The index of its VRF, bridge or bond.
  uint32_t mtu = 0;
  wire::MacAddress mac{};
  std::vector<wire::IpAddress> addresses;
  std::vector<Sibling> siblings;
};

struct Route {
  int interface = 0;
  wire::IpAddress next_hop;
  wire::IpAddress source;
};

struct Neighbour {
  std::optional<wire::MacAddress> mac;
  bool awaits_use =
      true;  // The kernel will not resolve or confirm it until it has a packet for it.
};

// Queries the kernel's links, addresses, routes and neighbours, and receives their changes.
class Netlink {
 public:
  struct Changes {
    bool interfaces = false;
    bool routes = false;
    std::vector<std::pair<int, wire::IpAddress>> neighbours;
  };

  Netlink();

  // The descriptor is readable when TakeChanges has something to report.
  int changes_fd() const;
  Changes TakeChanges();

  std::vector<NetdevInfo> Netdevs();
  // If `interface` is zero, the route may use any interface. With no `source`, the kernel chooses.
  std::optional<Route> FindRoute(const wire::IpAddress& destination, int interface,
                                 const wire::IpAddress& source = {});
  Neighbour FindNeighbour(int interface, const wire::IpAddress& address);
  // Makes the kernel resolve a neighbour, or confirm a stale one, by ARP or neighbour discovery.
  static void Solicit(int interface, const wire::IpAddress& source, const wire::IpAddress& address);

 private:
  std::unique_ptr<nl_sock, void (*)(nl_sock*)> queries_;
  std::unique_ptr<nl_sock, void (*)(nl_sock*)> changes_;
};

}  // namespace verbsd::daemon
