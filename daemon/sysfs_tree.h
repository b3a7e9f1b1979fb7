#pragma once

#include <chrono>
#include <filesystem>
#include <map>

#include "daemon/device.h"

namespace verbsd::daemon {

// The files that the shim shows in place of /sys/class/infiniband and its neighbours.
class SysfsTree {
 public:
  // `lifespan` is how often UpdateCounters will be called.
  SysfsTree(std::filesystem::path root, std::chrono::milliseconds lifespan);
  SysfsTree(const SysfsTree&) = delete;
  SysfsTree& operator=(const SysfsTree&) = delete;
  ~SysfsTree();

  void Add(Device& device);
  // Rewrites what follows the interface: the port's state and its GIDs.
  void Update(const Device& device);
  // Rewrites the counters that have moved.
  void UpdateCounters(Device& device);

 private:
  void Clear();
  void WriteFile(const std::filesystem::path& path, const std::string& line) const;
  std::filesystem::path FolderOf(const Device& device) const;

  std::filesystem::path root_;
  std::chrono::milliseconds lifespan_;
  std::map<uint16_t, std::vector<uint64_t>> written_;  // Each device's counters, by its number.
};

}  // namespace verbsd::daemon
