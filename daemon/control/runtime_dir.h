#pragma once

#include <sys/file.h>
#include <sys/stat.h>

#include <filesystem>

#include "datapath/os/posix.h"

namespace verbsd::daemon {

// Creates a directory if need be. Throws if another user owns it, who could replace its files.
inline void MakeOwnDir(const std::filesystem::path& dir, mode_t mode, const std::string& remedy) {
  std::error_code ignored;
  std::filesystem::create_directories(dir.parent_path(), ignored);
  if (mkdir(dir.c_str(), mode) == 0) return;
  CheckCall(errno == EEXIST ? 0 : -1, "creating " + dir.string());
  // If the name is a symbolic link, the owners of both the link and its target matter.
  for (const int flags : {AT_SYMLINK_NOFOLLOW, 0}) {
    struct stat status {};
    CheckCall(fstatat(AT_FDCWD, dir.c_str(), &status, flags), "examining " + dir.string());
    if (status.st_uid == geteuid() || status.st_uid == 0) continue;
    throw std::runtime_error(dir.string() + " belongs to another user: " + remedy);
  }
}

// Creates a runtime directory if need be, and locks it for as long as the result is open. The
// result is empty if another daemon holds the lock. A new private directory is closed to other
// users.
inline UniqueFd LockRuntimeDir(const std::filesystem::path& dir, bool is_private) {
  MakeOwnDir(dir, is_private ? 0700 : 0755, "set VERBSD_RUNTIME_DIR to a directory of your own");
  const std::filesystem::path path = dir / "lock";
  UniqueFd lock(CheckCall(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600),
                          "opening " + path.string()));
  if (flock(lock.get(), LOCK_EX | LOCK_NB) != 0) return {};
  return lock;
}

}  // namespace verbsd::daemon
