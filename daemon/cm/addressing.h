#pragma once

#include <optional>
#include <string_view>

#include "daemon/device.h"
#include "daemon/netlink.h"
#include "daemon/socket_address.h"

// Which device an RDMA CM address belongs to. `visible` is the client's VERBSD_DEVICES.
namespace verbsd::daemon {

// An address of this host, and the GID that stands for it on a device. They differ only for
// loopback addresses, which any device can carry.
struct LocalAddress {
  Device* device = nullptr;
  wire::IpAddress ip;
  wire::IpAddress gid;
};

// The first visible device that owns the address.
std::optional<LocalAddress> FindLocal(const Devices& devices, std::string_view visible,
                                      const SocketAddress& address);

// Where the kernel would send from to reach the destination. Refuses if that is no visible device.
LocalAddress ChooseSource(const Devices& devices, std::string_view visible, Netlink& netlink,
                          const SocketAddress& destination);

}  // namespace verbsd::daemon
