#pragma once

#include <cstdint>
#include <functional>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "daemon/net/socket_address.h"

namespace verbsd::daemon {

class CmId;

// The address and port that an id is bound to.
struct Binding {
  CmId* owner = nullptr;
  uint16_t space = 0;  // rdma_ucm_port_space
  SocketAddress address;
  bool reuse_address = false;
  bool afonly = false;  // RDMA_OPTION_ID_AFONLY: an IPv6 wildcard does not cover IPv4.
  bool listening = false;

  bool Covers(const wire::IpAddress& ip) const;
  // Returns whether the two have an address in common, whatever their ports.
  bool Overlaps(const Binding& other) const {
    return Covers(other.address.ip) || other.Covers(address.ip);
  }
  uint64_t service_id() const { return uint64_t{space} << 16 | address.port; }
};

// The RDMA CM's ports, which on RoCE have nothing to do with the kernel's TCP and UDP ports.
class PortSpace {
 public:
  // Refuses with EADDRINUSE or EADDRNOTAVAIL. If the binding has no port it picks an ephemeral one,
  // preferably one for which `is_taken_elsewhere` is false.
  void Bind(Binding& binding, const std::function<bool(const SocketAddress&)>& is_taken_elsewhere);
  void Unbind(const Binding& binding);
  // Refuses if another id is bound to the same address and port, even with `reuse_address`.
  void Listen(Binding& binding);
  CmId* FindListener(uint64_t service_id, const wire::IpAddress& ip) const;

 private:
  void RequireFree(const Binding& binding, bool may_share) const;
  void PickPort(Binding& binding) const;

  absl::flat_hash_map<uint64_t, absl::flat_hash_set<const Binding*>> by_service_;
};

}  // namespace verbsd::daemon
