#include "daemon/cm/addressing.h"

#include "protocol/refusal.h"

namespace verbsd::daemon {
namespace {

Device* First(const Devices& devices, DeviceFilter usable, auto suits) {
  for (const auto transport : {config::Transport::kRoce, config::Transport::kIwarp}) {
    for (const auto& device : devices) {
      if (device->transport() == transport && usable(*device) && suits(*device)) {
        return device.get();
      }
    }
  }
  return nullptr;
}

}  // namespace

std::optional<LocalAddress> FindLocal(const Devices& devices, DeviceFilter usable,
                                      const SocketAddress& address) {
  const wire::IpAddress& ip = address.ip;
  const wire::IpAddress gid = ip.is_loopback() ? ip.LoopbackOfFamily() : ip;
  Device* owner = First(devices, usable, [&](const Device& device) {
    return device.Has({.ip = gid, .scope = address.scope});
  });
  if (owner != nullptr) return LocalAddress{owner, ip, gid};
  if (!ip.is_loopback()) return std::nullopt;

  Device* any = First(devices, usable, [](const Device& device) { return device.is_up(); });
  if (any == nullptr) return std::nullopt;
  return LocalAddress{any, ip, any->gids().front()};
}

LocalAddress ChooseSource(const Devices& devices, DeviceFilter usable, Netlink& netlink,
                          const SocketAddress& destination) {
  if (const auto local = FindLocal(devices, usable, destination)) return *local;
  const auto route = netlink.FindRoute(destination.ip, static_cast<int>(destination.scope));
  if (!route) Refuse(ENETUNREACH, "there is no route to ", destination.ip.ToString());
  Device* device = First(devices, usable, [&](const Device& candidate) {
    return candidate.interface().index() == route->interface && candidate.GidIndex(route->source);
  });
  if (device == nullptr) {
    Refuse(ENODEV, "the route to ", destination.ip.ToString(),
           " is through no device that the process can see: serve that interface with --netdev");
  }
  return {device, route->source, route->source};
}

}  // namespace verbsd::daemon
