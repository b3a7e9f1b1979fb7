#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "daemon/device/device.h"

namespace verbsd::daemon {

// The files that the shim shows in place of /sys/class/infiniband and related directories. A file
// is rewritten only if its contents change.
class SysfsTree {
 public:
  // `lifespan` is how often UpdateCounters will be called.
  SysfsTree(std::filesystem::path root, std::chrono::milliseconds lifespan);
  SysfsTree(SysfsTree&&) = delete;
  ~SysfsTree();

  void Add(Device& device);
  void Remove(const Device& device);
  // Rewrites the files that depend on the interface: the state and the GIDs of the port.
  void Update(const Device& device);
  void UpdateCounters(Device& device);

 private:
  void Clear();
  void WriteFile(const std::filesystem::path& path, const std::string& line);
  std::filesystem::path DirectoryOf(const Device& device) const;

  std::filesystem::path root_;
  std::chrono::milliseconds lifespan_;
  absl::flat_hash_map<std::string, std::string> written_;  // Each file's line, by its path.
  bool adding_ = false;
};

}  // namespace verbsd::daemon
