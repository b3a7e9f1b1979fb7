#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "daemon/device/device.h"

namespace verbsd::daemon {

// The files that the shim shows in place of /sys/class/infiniband and its neighbours. Only
// those that change are written again.
class SysfsTree {
 public:
  // `lifespan` is how often UpdateCounters will be called.
  SysfsTree(std::filesystem::path root, std::chrono::milliseconds lifespan);
  SysfsTree(const SysfsTree&) = delete;
  SysfsTree& operator=(const SysfsTree&) = delete;
  ~SysfsTree();

  void Add(Device& device);
  void Remove(const Device& device);
  // Rewrites what follows the interface: the port's state and its GIDs.
  void Update(const Device& device);
  void UpdateCounters(Device& device);

 private:
  void Clear();
  void WriteFile(const std::filesystem::path& path, const std::string& line);
  std::filesystem::path FolderOf(const Device& device) const;

  std::filesystem::path root_;
  std::chrono::milliseconds lifespan_;
  absl::flat_hash_map<std::string, std::string> written_;  // Each file's line, by its path.
  bool adding_ = false;
};

}  // namespace verbsd::daemon
