#pragma once

#include <functional>
#include <vector>

#include "daemon/device/device.h"
#include "daemon/device/sysfs_tree.h"

namespace verbsd::daemon {

// The daemon's devices. It adds them as the settings ask and as interfaces appear, keeps them and
// their sysfs files in step with the kernel, and removes them.
class DeviceTable {
 public:
  struct Hooks {
    std::function<void(Device&)> on_added;
    // This must let go of everything that refers to the device.
    std::function<void(Device&)> on_removal;
  };

  DeviceTable(const Interface::Host& host, const config::Settings& settings,
              const std::filesystem::path& sysfs_root, Hooks hooks);

  const Devices& all() const { return devices_; }
  // Returns null if no device has that id.
  Device* Find(uint64_t id) const;
  // These are configured, and their interfaces do not exist yet.
  const std::vector<config::DeviceSettings>& awaited() const { return awaited_; }

  void AddConfigured();
  void Add(const NetdevInfo& netdev, config::DeviceSettings settings);
  // The other devices keep their ids, and the next device does not take this one's.
  void Remove(Device& device);
  void RefreshSysfs();

 private:
  std::shared_ptr<Interface> InterfaceOf(const NetdevInfo& netdev);
  void DropUnusedInterfaces();
  void AddAwaited(const std::vector<NetdevInfo>& netdevs);
  void AddPrivate(const std::vector<NetdevInfo>& netdevs);
  void RemovePrivate(const std::vector<NetdevInfo>& netdevs);
  void OnNetlink();
  void Follow(Interface& interface, const NetdevInfo* netdev);

  const Interface::Host host_;
  const config::Settings& settings_;
  const Hooks hooks_;
  SysfsTree sysfs_;
  std::vector<std::shared_ptr<Interface>> interfaces_;
  Devices devices_;
  DeviceId next_id_ = 0;
  std::vector<config::DeviceSettings> awaited_;
  EventLoop::Watch netlink_watch_;
};

}  // namespace verbsd::daemon
