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

struct NetdevInfo {
  int index = 0;
  std::string name;
  bool up = false;
  bool loopback = false;
  bool ethernet = false;
  uint32_t mtu = 0;
  wire::MacAddress mac{};
  std::vector<wire::IpAddress> addresses;
};

struct Route {
  int interface = 0;
  wire::IpAddress next_hop;
  wire::IpAddress source;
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
  // If `interface` is zero, the route may use any interface.
  std::optional<Route> FindRoute(const wire::IpAddress& destination, int interface);
  std::optional<wire::MacAddress> FindNeighbour(int interface, const wire::IpAddress& address);
  // Makes the kernel resolve a neighbour, or confirm a stale one, by ARP or neighbour discovery.
  void Solicit(int interface, const wire::IpAddress& address);

 private:
  std::unique_ptr<nl_sock, void (*)(nl_sock*)> queries_;
  std::unique_ptr<nl_sock, void (*)(nl_sock*)> changes_;
};

}  // namespace verbsd::daemon
