#pragma once

#include <functional>
#include <set>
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
    std::function<bool(const Device&)> is_open;
  };

  static constexpr uint32_t kFirstLoopbackIndex = 1'000'000;

  DeviceTable(const Interface::Host& host, const config::Settings& settings,
              const std::filesystem::path& runtime_dir, Hooks hooks);

  const Devices& all() const { return devices_; }
  // Returns null if no device has that id.
  Device* Find(uint64_t id) const;
  uint32_t next_index() const { return next_index_; }
  // These are configured, and their interfaces do not exist yet.
  const std::vector<config::DeviceSettings>& awaited() const { return awaited_; }

  void AddConfigured();
  void RefreshSysfs();

  // Serves `rdma link add`. Scripts expect the link to be the interface's only device, so those
  // that have their default names give way to it, and return when its last link is deleted. A
  // device that is added under its default name is no link, but one of those.
  void AddLink(const std::string& name, config::Transport transport, const std::string& netdev);
  // Serves `rdma link delete`, for any device.
  void DeleteLink(Device& device);
  bool has_links() const { return !links_.empty(); }
  // Whether DeleteLink has removed a device that was no link.
  bool has_deletions() const { return !with_deletions_.empty(); }

 private:
  Device& Add(const NetdevInfo& netdev, config::DeviceSettings settings);
  // The other devices keep their ids, and the next device does not take this one's.
  void Remove(Device& device);
  std::vector<Device*> DevicesOn(const std::string& netdev) const;
  uint32_t NewIndex(const NetdevInfo& netdev);
  config::DeviceSettings SettingsOfLink(config::Transport transport,
                                        const std::string& netdev) const;
  void RestoreDisplaced(const std::vector<NetdevInfo>& netdevs);
  std::shared_ptr<Interface> InterfaceOf(const NetdevInfo& netdev);
  void DropUnusedInterfaces();
  void AddAwaited(const std::vector<NetdevInfo>& netdevs);
  void AddPrivate(const std::vector<NetdevInfo>& netdevs);
  void RemoveOrphans(const std::vector<NetdevInfo>& netdevs);
  void OnNetlink();
  void Follow(Interface& interface, const NetdevInfo* netdev);

  const Interface::Host host_;
  const config::Settings& settings_;
  const Hooks hooks_;
  SysfsTree sysfs_;
  std::vector<std::shared_ptr<Interface>> interfaces_;
  Devices devices_;
  DeviceId next_id_ = 0;
  const std::filesystem::path index_file_;  // It holds `next_index_`, and outlives the daemon.
  uint32_t next_index_ = 0;
  std::vector<config::DeviceSettings> awaited_;
  std::set<DeviceId> links_;
  std::vector<config::DeviceSettings> displaced_;
  std::set<std::string> with_deletions_;  // These are the names of interfaces.
  EventLoop::Watch netlink_watch_;
};

}  // namespace verbsd::daemon
