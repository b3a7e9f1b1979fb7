#pragma once

#include <chrono>
#include <filesystem>
#include <string>

#include <absl/container/flat_hash_map.h>

#include "daemon/device/device.h"

namespace verbsd::daemon {

// The files that the shim shows in place of /sys/class/infiniband, related directories, and the
// listing of /dev/infiniband. A file is rewritten only if its contents change. If a device's files
// cannot be written, the failure is logged and counted, and each Refresh tries again.
class SysfsTree {
 public:
  // `lifespan` is how often Refresh will be called.
  SysfsTree(std::filesystem::path root, std::chrono::milliseconds lifespan);
  SysfsTree(SysfsTree&&) = delete;
  ~SysfsTree();

  // Until the first Refresh the daemon is starting, and so a failure throws.
  void Add(Device& device);
  void Remove(const Device& device);
  // Rewrites the files that depend on the interface: the state and the GIDs of the port.
  void Update(Device& device);
  // Rewrites the counters, and whatever an earlier failure has left out of date.
  void Refresh(Device& device);

 private:
  // Each of these includes the files of those before it.
  enum class Files : uint8_t { kCounters, kPort, kAll };

  void Clear();
  void Write(Device& device, Files files);
  void WriteAll(Device& device);
  void WritePort(const Device& device);
  void WriteCounters(Device& device);
  void WriteFile(const std::filesystem::path& path, const std::string& line);

  std::filesystem::path root_;
  // As with rxe, the devices are virtual, so that topology code looks for them on no PCI bus.
  std::filesystem::path virtual_ = root_ / "devices/virtual";
  std::chrono::milliseconds lifespan_;
  absl::flat_hash_map<std::string, std::string> written_;  // Each file's line, by its path.
  absl::flat_hash_map<DeviceId, Files> out_of_date_;
  bool adding_ = false;
  bool starting_ = true;
};

}  // namespace verbsd::daemon
