#include "daemon/device/device_table.h"

#include <algorithm>
#include <fstream>

#include <absl/cleanup/cleanup.h>

#include "daemon/device/iwarp_device.h"
#include "daemon/device/roce_device.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

const NetdevInfo* Named(const std::vector<NetdevInfo>& netdevs, const std::string& name) {
  const auto found = std::ranges::find(netdevs, name, &NetdevInfo::name);
  return found == netdevs.end() ? nullptr : &*found;
}

// Returns the MAC address as an EUI-64, or the next value that is free. Without netlink, librdmacm
// lists devices in GUID order, so iWARP follows RoCE and loopback comes last.
wire::Guid NewGuid(const NetdevInfo& netdev, const Devices& others) {
  constexpr wire::MacAddress kLast{0xfc, 0xff, 0xf0};
  const wire::IpAddress address = wire::LinkLocalAddress(netdev.loopback ? kLast : netdev.mac);
  Bytes identifier = Bytes(address.bytes).last(sizeof(wire::Guid));
  for (uint64_t number = Take<wire::Be64>(identifier);; number += 1 << 24) {
    const auto guid = std::bit_cast<wire::Guid>(wire::Be64(number));
    if (std::ranges::count(others, guid, &Device::guid) == 0) return guid;
  }
}

bool HasDefaultName(const config::DeviceSettings& device) {
  return device.name == config::DeviceSettings{device.netdev, device.link, device.transport}.name;
}

std::unique_ptr<Device> NewDevice(Device::Spec spec, const config::Settings& settings) {
  if (spec.settings.transport == config::Transport::kIwarp) {
    return std::make_unique<IwarpDevice>(std::move(spec), settings.iwarp);
  }
  return std::make_unique<RoceDevice>(std::move(spec), settings.roce);
}

}  // namespace

DeviceTable::DeviceTable(const Interface::Host& host, const config::Settings& settings,
                         const std::filesystem::path& runtime_dir, Hooks hooks)
    : host_(host),
      settings_(settings),
      hooks_(std::move(hooks)),
      sysfs_(runtime_dir / "sys", settings.metrics.lifespan),
      index_file_(runtime_dir / "next-index"),
      netlink_watch_(host.loop, host.netlink.changes_fd(), EPOLLIN, [this] { OnNetlink(); }) {
  std::ifstream(index_file_) >> next_index_;
}

Device* DeviceTable::Find(uint64_t id) const {
  const auto found = std::ranges::find(devices_, id, &Device::id);
  return found == devices_.end() ? nullptr : found->get();
}

std::vector<Device*> DeviceTable::DevicesOn(const std::string& netdev) const {
  std::vector<Device*> found;
  for (const auto& device : devices_) {
    if (device->interface().name() == netdev) found.push_back(device.get());
  }
  return found;
}

// librdmacm lists devices by index, and libfabric takes the first, so loopback comes last.
uint32_t DeviceTable::NewIndex(const NetdevInfo& netdev) {
  uint32_t index = 0;
  do {
    index = next_index_++ % kFirstLoopbackIndex + (netdev.loopback ? kFirstLoopbackIndex : 0);
  } while (std::ranges::count(devices_, index, &Device::index) != 0);
  std::ofstream(index_file_) << next_index_ << '\n';
  return index;
}

void DeviceTable::AddConfigured() {
  const std::vector<NetdevInfo> netdevs = host_.netlink.Netdevs();
  AddPrivate(netdevs);
  for (const config::DeviceSettings& device : settings_.devices) {
    if (const NetdevInfo* netdev = Named(netdevs, device.netdev)) {
      Add(*netdev, device);
      continue;
    }
    if (std::ranges::count(awaited_, device.netdev, &config::DeviceSettings::netdev) == 0) {
      Log(Severity::kWarning, "there is no interface '", device.netdev,
          "' (`ip link` lists them): it will be served when it appears");
    }
    awaited_.push_back(device);
  }
}

Device& DeviceTable::Add(const NetdevInfo& netdev, config::DeviceSettings settings) {
  if (std::ranges::count(devices_, settings.name, &Device::name) != 0) {
    throw std::runtime_error("two devices are named " + settings.name);
  }
  if (netdev.loopback) settings.link = config::LinkKind::kNone;
  if (settings.link == config::LinkKind::kAuto) settings.link = config::LinkKind::kSocket;
  while (Find(next_id_) != nullptr) ++next_id_;
  const absl::Cleanup prune = [this] { DropUnusedInterfaces(); };
  Device& device =
      *devices_.emplace_back(NewDevice({next_id_, NewIndex(netdev), NewGuid(netdev, devices_),
                                        std::move(settings), InterfaceOf(netdev)},
                                       settings_));
  ++next_id_;

  absl::Cleanup undo = [&] { Remove(device); };
  hooks_.on_added(device);
  sysfs_.Add(device);
  std::move(undo).Cancel();
  Log(Severity::kInfo, "serving ", device.name(), ", MTU ", device.interface().state().active_mtu,
      device.reaches_other_hosts() ? absl::StrCat(", link ", config::NameOf(device.link_kind()))
                                   : ", for this host only");
  return device;
}

void DeviceTable::Remove(Device& device) {
  sysfs_.Remove(device);
  hooks_.on_removal(device);
  links_.erase(device.id());
  std::erase_if(devices_, [&](const auto& each) { return each.get() == &device; });
  DropUnusedInterfaces();
}

void DeviceTable::AddLink(const std::string& name, config::Transport transport,
                          const std::string& netdev) {
  const std::vector<NetdevInfo> netdevs = host_.netlink.Netdevs();
  if (Named(netdevs, netdev) == nullptr) Refuse(ENODEV, "there is no interface ", netdev);
  config::DeviceSettings settings = SettingsOfLink(transport, netdev);
  settings.name = name;
  const bool is_link = !HasDefaultName(settings);
  std::vector<Device*> giving_way;
  for (const auto& device : devices_) {
    const bool is_neighbour = device->interface().name() == netdev;
    if (is_link && is_neighbour && HasDefaultName(device->settings())) {
      if (hooks_.is_open(*device)) {
        Refuse(EBUSY, "the link would replace ", device->name(), ", which a program has open");
      }
      giving_way.push_back(device.get());
    } else if (device->name() == name || (is_neighbour && device->transport() == transport)) {
      Refuse(EEXIST, device->interface().name(), " already has ", device->name());
    }
  }

  const absl::Cleanup on_failure = [&] { RestoreDisplaced(netdevs); };
  for (Device* device : giving_way) {
    Log(Severity::kInfo, "removing ", device->name(), ", which gives way to ", name);
    displaced_.push_back(device->settings());
    Remove(*device);
  }
  const Device& added = Add(*Named(netdevs, netdev), std::move(settings));
  if (is_link) links_.insert(added.id());
  for (auto* absent : {&displaced_, &awaited_}) {
    std::erase_if(*absent, [&](const config::DeviceSettings& each) { return each.name == name; });
  }
}

// A new device reaches the network in the way that the interface's others do.
config::DeviceSettings DeviceTable::SettingsOfLink(config::Transport transport,
                                                   const std::string& netdev) const {
  config::DeviceSettings settings{netdev};
  const auto configured =
      std::ranges::find(settings_.devices, netdev, &config::DeviceSettings::netdev);
  if (configured != settings_.devices.end()) settings = *configured;
  if (settings_.is_private) settings.link = config::LinkKind::kNone;
  settings.transport = transport;
  return settings;
}

void DeviceTable::DeleteLink(Device& device) {
  if (!links_.contains(device.id())) with_deletions_.insert(device.interface().name());
  Remove(device);
  RestoreDisplaced(host_.netlink.Netdevs());
}

void DeviceTable::RestoreDisplaced(const std::vector<NetdevInfo>& netdevs) {
  const auto is_link = [&](const Device* device) { return links_.contains(device->id()); };
  std::erase_if(displaced_, [&](const config::DeviceSettings& device) {
    if (std::ranges::any_of(DevicesOn(device.netdev), is_link)) return false;
    if (!settings_.is_private || Named(netdevs, device.netdev)) awaited_.push_back(device);
    return true;
  });
  AddAwaited(netdevs);
}

void DeviceTable::DropUnusedInterfaces() {
  std::erase_if(interfaces_, [](const auto& interface) { return interface.use_count() == 1; });
}

std::shared_ptr<Interface> DeviceTable::InterfaceOf(const NetdevInfo& netdev) {
  const auto found = std::ranges::find(interfaces_, netdev.name, &Interface::name);
  if (found != interfaces_.end()) return *found;
  return interfaces_.emplace_back(std::make_shared<Interface>(host_, netdev));
}

// A device that cannot be served is tried again when an interface next changes.
void DeviceTable::AddAwaited(const std::vector<NetdevInfo>& netdevs) {
  std::erase_if(awaited_, [&](const config::DeviceSettings& device) {
    const NetdevInfo* netdev = Named(netdevs, device.netdev);
    if (netdev == nullptr) return false;
    try {
      Add(*netdev, device);
      return true;
    } catch (const std::exception& failure) {
      Log(Severity::kError, device.netdev, ": ", failure.what());
      return false;
    }
  });
}

// A private daemon serves loopback, and every interface that has an address.
void DeviceTable::AddPrivate(const std::vector<NetdevInfo>& netdevs) {
  if (!settings_.is_private) return;
  for (const NetdevInfo& netdev : netdevs) {
    const bool settled = !DevicesOn(netdev.name).empty() || with_deletions_.contains(netdev.name);
    if (settled || (!netdev.loopback && netdev.addresses.empty())) continue;
    for (const auto transport : {config::Transport::kRoce, config::Transport::kIwarp}) {
      config::DeviceSettings device{netdev.name, config::LinkKind::kNone, transport};
      const auto other_name = settings_.private_names.find(device.name);
      if (other_name != settings_.private_names.end()) device.name = other_name->second;
      Add(netdev, device);
    }
  }
}

// A link, and any device of a private daemon, goes with its interface, as in Linux. A device that
// the settings name stays, and waits for its interface to come back.
void DeviceTable::RemoveOrphans(const std::vector<NetdevInfo>& netdevs) {
  std::vector<Device*> orphans;
  for (const auto& device : devices_) {
    if (!settings_.is_private && !links_.contains(device->id())) continue;
    if (Named(netdevs, device->interface().name()) == nullptr) orphans.push_back(device.get());
  }
  for (Device* device : orphans) {
    Log(Severity::kInfo, "removing ", device->name(), ", whose interface has gone");
    Remove(*device);
  }
}

void DeviceTable::OnNetlink() {
  const Netlink::Changes changes = host_.netlink.TakeChanges();
  if (changes.interfaces) {
    const std::vector<NetdevInfo> netdevs = host_.netlink.Netdevs();
    RemoveOrphans(netdevs);
    for (const auto& interface : interfaces_) Follow(*interface, Named(netdevs, interface->name()));
    RestoreDisplaced(netdevs);
    AddPrivate(netdevs);
  }
  for (const auto& interface : interfaces_) {
    if (changes.routes) interface->next_hops().OnRoutesChanged();
    for (const auto& [index, neighbour] : changes.neighbours) {
      if (index == interface->index()) interface->next_hops().OnNeighbourChanged(neighbour);
    }
  }
}

// The files change before the events go, since programs read them when they get an event.
void DeviceTable::Follow(Interface& interface, const NetdevInfo* netdev) {
  if (!interface.Follow(netdev)) return;
  for (Device* device : DevicesOn(interface.name())) {
    device->ReadRate();
    sysfs_.Update(*device);
    device->AnnounceChanges();
  }
}

void DeviceTable::RefreshSysfs() {
  for (const auto& device : devices_) sysfs_.Refresh(*device);
}

}  // namespace verbsd::daemon
