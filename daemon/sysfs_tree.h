#pragma once

#include <filesystem>

#include "daemon/device.h"

namespace verbsd::daemon {

// The files that the shim shows in place of /sys/class/infiniband and its neighbours.
class SysfsTree {
 public:
  explicit SysfsTree(std::filesystem::path root);
  SysfsTree(const SysfsTree&) = delete;
  SysfsTree& operator=(const SysfsTree&) = delete;
  ~SysfsTree();

  void Add(const Device& device);
  // Rewrites what follows the interface: the port's state and its GIDs.
  void Update(const Device& device);

 private:
  void Clear();

  std::filesystem::path root_;
};

}  // namespace verbsd::daemon
