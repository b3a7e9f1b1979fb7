#pragma once

#include <dirent.h>
#include <sys/types.h>

#include <array>
#include <optional>

// The paths that the shim serves in the kernel's place.
namespace verbsd::shim {

// A path as the C library should see it: in the daemon's tree if it is one of RDMA's in sysfs.
class Redirected {
 public:
  explicit Redirected(const char* path);
  Redirected(const Redirected&) = delete;
  Redirected& operator=(const Redirected&) = delete;

  operator const char*() const { return path_; }

 private:
  const char* path_;
  std::array<char, 1024> buffer_;
};

// A file in /dev/infiniband.
class DeviceNode {
 public:
  // Empty for a path elsewhere.
  static std::optional<DeviceNode> At(const char* path);

  bool Exists() const;
  dev_t number() const;
  // As open(2).
  int Open() const;

 private:
  explicit DeviceNode(const char* name);

  const char* name_;
  std::optional<unsigned> uverbs_;
};

// False, having said why, if a listing of this folder would show the devices of no live daemon.
bool MayList(const char* path);

// Most programs take the first device that libibverbs lists, which is the first that readdir gives.
// So a listing of /sys/class/infiniband_verbs is sorted by number, which puts RoCE first. A listing
// that is being read while a device is added or removed may miss or repeat another device.
void MarkForSorting(const char* path, DIR* dir);
void RenameToSortedOrder(DIR* dir, char* name);

// Whether VERBSD_DEVICES hides this entry of a folder.
bool IsHidden(DIR* dir, unsigned char type, const char* name);

}  // namespace verbsd::shim
