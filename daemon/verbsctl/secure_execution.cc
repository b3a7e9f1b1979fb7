#include "daemon/verbsctl/secure_execution.h"

#include <endian.h>
#include <linux/capability.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <array>
#include <cstdint>
#include <fstream>
#include <string>

namespace verbsd::verbsctl {
namespace {

// stat(2) gives the overflow ID for an owner that this user namespace does not map. `kind` is "uid"
// or "gid".
bool MayBeUnmapped(uint32_t id, const std::string& kind) {
  uint32_t overflow = 65534, inside = 0, outside = 0, count = UINT32_MAX;
  std::ifstream("/proc/sys/kernel/overflow" + kind) >> overflow;
  std::ifstream("/proc/self/" + kind + "_map") >> inside >> outside >> count;
  return id == overflow && count != UINT32_MAX;
}

// This follows "Transformation of capabilities during execve()" in capabilities(7).
bool GainsCapabilities(const std::filesystem::path& binary, bool no_new_privs) {
  // The attribute is longer if it is meant for the root of another user namespace.
  vfs_cap_data file{};
  if (getxattr(binary.c_str(), "security.capability", &file, sizeof file) != XATTR_CAPS_SZ_2) {
    return false;
  }
  // The effective bit counts even if no_new_privs withholds the capabilities themselves.
  if ((le32toh(file.magic_etc) & VFS_CAP_FLAGS_EFFECTIVE) != 0) return true;

  __user_cap_header_struct header{.version = _LINUX_CAPABILITY_VERSION_3};
  std::array<__user_cap_data_struct, VFS_CAP_U32_2> own{};
  syscall(SYS_capget, &header, own.data());
  for (unsigned long capability = 0; capability < 32 * own.size(); ++capability) {
    const size_t word = CAP_TO_INDEX(capability);
    uint32_t gained = le32toh(file.data[word].inheritable) & own[word].inheritable;
    if (prctl(PR_CAPBSET_READ, capability) == 1) gained |= le32toh(file.data[word].permitted);
    if (no_new_privs) gained &= own[word].permitted;
    if ((gained & CAP_TO_MASK(capability)) != 0) return true;
  }
  return false;
}

}  // namespace

const char* CauseOfSecureExecution(const std::filesystem::path& binary) {
  struct stat file {};
  struct statvfs mount {};
  if (stat(binary.c_str(), &file) != 0 || statvfs(binary.c_str(), &mount) != 0) return nullptr;
  if ((mount.f_flag & ST_NOSUID) != 0) return nullptr;

  const bool no_new_privs = prctl(PR_GET_NO_NEW_PRIVS, 0L, 0L, 0L, 0L) == 1;
  const bool sets_user = (file.st_mode & S_ISUID) != 0 && file.st_uid != getuid();
  // Unless the group may execute the file, this bit means mandatory locking.
  const bool sets_group =
      (file.st_mode & S_ISGID) != 0 && (file.st_mode & S_IXGRP) != 0 && file.st_gid != getgid();
  if ((sets_user || sets_group) && !no_new_privs && !MayBeUnmapped(file.st_uid, "uid") &&
      !MayBeUnmapped(file.st_gid, "gid")) {
    return sets_user ? "is setuid" : "is setgid";
  }
  if (getuid() != 0 && GainsCapabilities(binary, no_new_privs)) return "has file capabilities";
  return nullptr;
}

}  // namespace verbsd::verbsctl
