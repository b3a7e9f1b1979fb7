#pragma once

#include <sys/stat.h>

#include <cstdio>
#include <string>

#include "datapath/os/posix.h"

// The log file of a daemon that verbsctl starts. Only a process that holds the lock of the runtime
// directory may rotate it.
namespace verbsd {

inline constexpr const char* kLogFileName = "verbsd.log";
// verbsctl sets this variable to tell a daemon that its standard error is that file.
inline constexpr const char* kLogFileVariable = "VERBSD_LOGS_TO_FILE";

// Returns a descriptor, or -1 and errno.
inline int OpenLogFile(const std::string& path) {
  return open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK,
              0600);
}

// If the file has at least `size` bytes, it replaces PATH.1. If it cannot, it is emptied.
inline void RotateLogFile(const std::string& path, off_t size) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  if (status.st_size < size || std::rename(path.c_str(), (path + ".1").c_str()) == 0) return;
  const UniqueFd emptied(open(path.c_str(), O_WRONLY | O_TRUNC | O_CLOEXEC | O_NOFOLLOW));
}

}  // namespace verbsd
