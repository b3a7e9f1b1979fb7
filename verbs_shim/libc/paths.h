#pragma once

#include <dirent.h>
#include <sys/types.h>

#include <optional>

#include "verbs_shim/abi/runtime_dir.h"

// The paths in /sys and /dev that the shim emulates.
namespace verbsd::shim {

bool IsEmulated(const char* path);

// Maps an emulated path into the daemon's sysfs tree, and leaves any other path unchanged.
class Redirected {
 public:
  explicit Redirected(const char* path);
  Redirected(Redirected&&) = delete;

  operator const char*() const { return path_; }

 private:
  const char* path_;
  abi::DirName in_tree_;
};

// A file in /dev/infiniband.
struct DeviceNode {
  // Returns nothing for a path in any other directory.
  static std::optional<DeviceNode> At(const char* path);

  bool Exists() const;
  dev_t number() const;
  // Returns a descriptor, or -1 and errno.
  int Open() const;

  const char* name;
  std::optional<unsigned> uverbs_number;
};

// Like opendir, but fails with ENODEV instead of listing the devices of an unreachable daemon.
DIR* OpenDirectory(const char* path);

// Most programs take the first device that libibverbs lists, which is the first that readdir gives.
// So a listing of /sys/class/infiniband_verbs is sorted by number, which puts RoCE first. A listing
// that is being read while a device is added or removed may miss or repeat another device.
void RenameToSortedOrder(DIR* dir, char* name);

// Whether VERBSD_DEVICES hides this directory entry.
bool IsHidden(DIR* dir, unsigned char type, const char* name);

}  // namespace verbsd::shim
