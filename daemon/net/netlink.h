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

// The kernel owns addresses, routes and neighbours. This asks it about them and hears of changes.
class Netlink {
 public:
  struct Changes {
    bool interfaces = false;
    bool routes = false;
    std::vector<std::pair<int, wire::IpAddress>> neighbours;
  };

  Netlink();

  // Readable when there are changes.
  int changes_fd() const;
  Changes TakeChanges();

  std::vector<NetdevInfo> Netdevs();
  // With `interface` zero, through any.
  std::optional<Route> FindRoute(const wire::IpAddress& destination, int interface);
  std::optional<wire::MacAddress> FindNeighbour(int interface, const wire::IpAddress& address);
  // Has the kernel resolve a neighbour, or confirm one that has gone stale.
  void Solicit(int interface, const wire::IpAddress& address);

 private:
  std::unique_ptr<nl_sock, void (*)(nl_sock*)> queries_;
  std::unique_ptr<nl_sock, void (*)(nl_sock*)> changes_;
};

}  // namespace verbsd::daemon
