#pragma once

#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "verbs_shim/abi/socket.h"

// Where daemon, shim and verbsctl meet.
namespace verbsd::abi {

inline constexpr const char* kSystemRuntimeDir = "/run/verbsd";
inline constexpr const char* kSocketName = "control.sock";

using DirName = std::array<char, 512>;

// Null unless the variable is set to something.
inline const char* Setting(const char* variable) {
  const char* value = secure_getenv(variable);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

// Empty, which names nothing, if it is too long.
inline DirName MakeDirName(const char* path, const char* suffix = "") {
  DirName name{};
  const int size = std::snprintf(name.data(), name.size(), "%s%s", path, suffix);
  return static_cast<size_t>(size) < name.size() ? name : DirName{};
}

// VERBSD_RUNTIME_DIR, or else a folder of this user's own.
inline DirName OwnRuntimeDir() {
  if (const char* chosen = Setting("VERBSD_RUNTIME_DIR")) return MakeDirName(chosen);
  // After su, XDG_RUNTIME_DIR can still name the other user's folder.
  const char* session = Setting("XDG_RUNTIME_DIR");
  if (session != nullptr && eaccess(session, W_OK) == 0 && geteuid() != 0) {
    return MakeDirName(session, "/verbsd");
  }
  DirName name{};
  (void)std::snprintf(name.data(), name.size(), "/tmp/verbsd-%u", geteuid());
  return name;
}

// False if the folder's name is too long for a socket address.
inline bool SocketAddress(const char* dir, sockaddr_un& out) {
  out = {.sun_family = AF_UNIX};
  const int size = std::snprintf(out.sun_path, sizeof out.sun_path, "%s/%s", dir, kSocketName);
  errno = ENAMETOOLONG;
  return size < int{sizeof out.sun_path};
}

// A connection to the daemon in `dir`, or -1 and errno.
inline int Connect(const char* dir) {
  sockaddr_un address{};
  if (!SocketAddress(dir, address)) return -1;
  const int fd = Renumber(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (fd < 0) return -1;
  while (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
    if (errno == EINTR) continue;
    const int error = errno;
    close(fd);
    errno = error;
    return -1;
  }
  return fd;
}

// Where a client looks: VERBSD_RUNTIME_DIR, or the system daemon's if one answers, or its own.
inline DirName FindRuntimeDir() {
  if (Setting("VERBSD_RUNTIME_DIR") != nullptr) return OwnRuntimeDir();
  const int fd = Connect(kSystemRuntimeDir);
  if (fd < 0) return OwnRuntimeDir();
  close(fd);
  return MakeDirName(kSystemRuntimeDir);
}

// Whether a comma-separated VERBSD_DEVICES lets a process see a device. An empty list shows all.
inline bool IsVisible(std::string_view list, std::string_view device) {
  if (list.empty()) return true;
  for (;;) {
    const size_t comma = list.find(',');
    if (std::string_view(list.data(), comma == list.npos ? list.size() : comma) == device)
      return true;
    if (comma == list.npos) return false;
    list.remove_prefix(comma + 1);
  }
}

}  // namespace verbsd::abi
