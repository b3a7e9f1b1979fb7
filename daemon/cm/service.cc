#include "daemon/cm/service.h"

#include <filesystem>

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_listener.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

// Each network namespace has its own such file, which unlike /proc/PID/ns/net anyone may look at.
bool IsInOurNetwork(pid_t pid) {
  std::error_code hidden;
  return std::filesystem::equivalent(absl::StrCat("/proc/", pid, "/net/dev"), "/proc/self/net/dev",
                                     hidden);
}

}  // namespace

// Programs keep the numbers of an earlier daemon's ids, so this one starts far from those.
CmService::CmService(EventLoop& loop, const Devices& devices, Netlink& netlink, FaultTable& faults,
                     uint32_t epoch)
    : loop_(loop),
      devices_(devices),
      netlink_(netlink),
      faults_(faults),
      disconnected_ids_(loop,
                        [this](uint32_t number) {
                          if (CmId* id = FindId(number)) id->OnQpDisconnected();
                        }),
      last_number_(epoch % 2048 << 20) {}

// Returns the first device that passes both filters, RoCE before iWARP.
Device* CmService::FindDevice(DeviceFilter usable, DeviceFilter suits) const {
  for (const auto transport : {config::Transport::kRoce, config::Transport::kIwarp}) {
    for (const auto& device : devices_) {
      if (device->transport() == transport && usable(*device) && suits(*device)) {
        return device.get();
      }
    }
  }
  return nullptr;
}

std::optional<LocalAddress> CmService::FindLocal(DeviceFilter usable,
                                                 const SocketAddress& address) const {
  const wire::IpAddress& ip = address.ip;
  const wire::IpAddress gid = ip.is_loopback() ? ip.LoopbackOfFamily() : ip;
  Device* owner = FindDevice(usable, [&](const Device& device) {
    return device.Has({.ip = gid, .scope = address.scope});
  });
  if (owner != nullptr) return LocalAddress{owner, ip, gid};
  if (!ip.is_loopback()) return std::nullopt;

  Device* any = FindDevice(usable, [](const Device& device) { return device.is_up(); });
  if (any == nullptr) return std::nullopt;
  return LocalAddress{any, ip, any->gids().front()};
}

// UCX and others fall back to TCP on ENODEV, which says that the address may be good for a socket.
void CmService::RefuseAddress(const Client& client, const wire::IpAddress& ip) const {
  const std::vector<NetdevInfo> netdevs = netlink_.Netdevs();
  const auto holder = std::ranges::find_if(netdevs, [&](const NetdevInfo& netdev) {
    return ip.is_loopback() ? netdev.loopback : std::ranges::count(netdev.addresses, ip) != 0;
  });
  int error = ENODEV;
  std::string why;
  if (holder != netdevs.end()) {
    why = absl::StrCat("no device that the process can see is on ", holder->name,
                       ": serve that interface with --netdev, or check VERBSD_DEVICES");
  } else if (IsInOurNetwork(client.pid)) {
    error = EADDRNOTAVAIL;
    why = "no interface has that address";
  } else {
    why =
        "the daemon's network namespace lacks that address: if it is a container's own, run verbsd "
        "in the container, or bind a wildcard address and have peers connect to the host";
  }
  Log(Severity::kWarning, "pid ", client.pid, ": rdma_bind_addr to ", ip.ToString(), ": ", why);
  Refuse(error, why);
}

LocalAddress CmService::ChooseSource(DeviceFilter usable, const SocketAddress& destination) const {
  if (const auto local = FindLocal(usable, destination)) return *local;
  const auto route = netlink_.FindRoute(destination.ip, static_cast<int>(destination.scope));
  if (!route) Refuse(ENETUNREACH, "there is no route to ", destination.ip.ToString());
  Device* device = FindDevice(usable, [&](const Device& candidate) {
    return candidate.interface().index() == route->interface && candidate.GidIndex(route->source);
  });
  if (device == nullptr) {
    Refuse(ENODEV, "the route to ", destination.ip.ToString(),
           " is through no device that the process can see: serve that interface with --netdev");
  }
  return {device, route->source, route->source};
}

bool CmService::HasDeviceAt(const SocketAddress& address) const {
  return std::ranges::any_of(devices_, [&](const auto& device) { return device->Has(address); });
}

bool CmService::IsLocal(const SocketAddress& address) const {
  return FindLocal([](const Device&) { return true; }, address).has_value();
}

// librdmacm keeps these numbers in an int.
uint32_t CmService::NewNumber() {
  do {
    last_number_ = last_number_ % INT32_MAX + 1;
  } while (ids_.contains(last_number_) || members_.contains(last_number_));
  return last_number_;
}

CmId& CmService::CreateId(CmChannel& channel, uint16_t space, ibv_qp_type qp_type,
                          uint32_t number) {
  if (number == 0) number = NewNumber();
  if (ids_.contains(number) || members_.contains(number)) Refuse(EEXIST, "the number is in use");
  CmId& id = *(ids_[number] = std::make_unique<CmId>(*this, channel, number, space, qp_type));
  channel.AddId(id);
  return id;
}

CmId* CmService::FindId(uint32_t number) const {
  const auto found = ids_.find(number);
  return found != ids_.end() ? found->second.get() : nullptr;
}

void CmService::OnDeviceAdded(Device& device) {
  agents_[device.id()] = CmAgent::For(*this, device);
  for (const auto& [number, id] : ids_) {
    try {
      if (IwarpListener* listener = id->iwarp_listener()) listener->AddDevice(device);
    } catch (const std::system_error& failure) {
      Log(Severity::kWarning, "pid ", id->channel().client().pid,
          ": its listener cannot hear a new iWARP device: ", failure.what());
    }
  }
}

// The listeners go first, so that no new request comes from the device. Withdrawing a request
// destroys its id, so the ids are looked up again by number.
void CmService::OnDeviceRemoval(const Device& device) {
  std::vector<uint32_t> numbers;
  for (const auto& [number, id] : ids_) {
    if (IwarpListener* listener = id->iwarp_listener()) listener->RemoveDevice(device);
    if (id->local().device == &device) numbers.push_back(number);
  }
  for (const uint32_t number : numbers) {
    CmId* id = FindId(number);
    if (id != nullptr && !id->is_reported()) id->channel().WithdrawRequest(*id);
    if (CmId* remaining = FindId(number)) remaining->OnDeviceRemoval();
  }
  agents_.erase(device.id());
}

}  // namespace verbsd::daemon
