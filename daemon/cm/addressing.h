#pragma once

#include <optional>

#include <absl/functional/function_ref.h>

#include "daemon/device/device.h"
#include "daemon/net/netlink.h"
#include "daemon/net/socket_address.h"

// Which device an RDMA CM address belongs to: the first that will do, RoCE before iWARP.
namespace verbsd::daemon {

using DeviceFilter = absl::FunctionRef<bool(const Device&)>;

// An address of this host, and the GID that stands for it on a device. They differ only for
// loopback addresses, which any device can carry.
struct LocalAddress {
  Device* device = nullptr;
  wire::IpAddress ip;
  wire::IpAddress gid;
};

std::optional<LocalAddress> FindLocal(const Devices& devices, DeviceFilter usable,
                                      const SocketAddress& address);

// Where the kernel would send from to reach the destination. Refuses if that is no usable device.
LocalAddress ChooseSource(const Devices& devices, DeviceFilter usable, Netlink& netlink,
                          const SocketAddress& destination);

}  // namespace verbsd::daemon
