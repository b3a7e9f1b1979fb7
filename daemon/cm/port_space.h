#pragma once

#include <cstdint>
#include <functional>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "daemon/net/socket_address.h"

namespace verbsd::daemon {

class CmId;

// One id's claim on an address and port.
struct Binding {
  CmId* owner = nullptr;
  uint16_t space = 0;  // rdma_ucm_port_space
  SocketAddress address;
  bool reuse_address = false;
  bool one_family = false;  // An IPv6 wildcard that leaves IPv4 alone.
  bool listening = false;

  bool Covers(const wire::IpAddress& ip) const;
  uint64_t service_id() const { return uint64_t{space} << 16 | address.port; }
};

// The RDMA CM's ports, which on RoCE have nothing to do with the kernel's TCP and UDP ports.
class PortSpace {
 public:
  // Picks a port if the binding has none. Refuses with EADDRINUSE or EADDRNOTAVAIL. It tries
  // to pick none that `is_taken_elsewhere`.
  void Bind(Binding& binding, const std::function<bool(const SocketAddress&)>& is_taken_elsewhere);
  void Unbind(const Binding& binding);
  // Refuses if anyone else has the port: a listener shares with nobody.
  void Listen(Binding& binding);
  CmId* FindListener(uint64_t service_id, const wire::IpAddress& ip) const;

 private:
  bool Conflicts(const Binding& binding, bool exclusive) const;
  void PickPort(Binding& binding) const;

  absl::flat_hash_map<uint64_t, absl::flat_hash_set<const Binding*>> by_service_;
};

}  // namespace verbsd::daemon
