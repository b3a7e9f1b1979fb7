#include "datapath/eal/assumed_sysfs.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <span>

#include <absl/strings/str_cat.h>

#include "datapath/os/scheduling.h"

namespace verbsd::datapath {
namespace {

thread_local std::span<const std::string> assumed_paths;

const char* StandInFor(const char* path) {
  return std::ranges::count(assumed_paths, std::string_view(path)) != 0 ? "/" : path;
}

}  // namespace

AssumedSysfs::AssumedSysfs() {
  for (const int cpu : AllowedCpus()) {
    paths_.push_back(absl::StrCat("/sys/devices/system/cpu/cpu", cpu, "/topology/core_id"));
  }
  assumed_paths = paths_;
}

AssumedSysfs::~AssumedSysfs() { assumed_paths = {}; }

}  // namespace verbsd::datapath

// These hide the C library's functions.
extern "C" int access(const char* name, int type) noexcept {
  return static_cast<int>(
      syscall(SYS_faccessat, AT_FDCWD, verbsd::datapath::StandInFor(name), type));
}

extern "C" int stat(const char* file, struct stat* buf) noexcept {
  return fstatat(AT_FDCWD, verbsd::datapath::StandInFor(file), buf, 0);
}
