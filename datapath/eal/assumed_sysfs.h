#pragma once

#include <string>
#include <vector>

namespace verbsd::datapath {

// DPDK uses a CPU only if it finds that CPU's core_id in sysfs, and starts only if it finds
// /sys/module. It has no option against either. gVisor lacks the first, and a sandbox without /sys
// both. While this object lives, the calling thread's `access` and `stat` say that they exist.
class AssumedSysfs {
 public:
  AssumedSysfs();
  AssumedSysfs(AssumedSysfs&&) = delete;
  ~AssumedSysfs();

 private:
  std::vector<std::string> paths_{"/sys/module"};
};

}  // namespace verbsd::datapath
