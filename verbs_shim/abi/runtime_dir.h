#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "verbs_shim/abi/socket.h"

// How the daemon, the shim and verbsctl find the runtime directory, which holds the control socket.
namespace verbsd::abi {

inline constexpr const char* kSystemRuntimeDir = "/run/verbsd";
inline constexpr const char* kSocketName = "control.sock";
// This file holds kHostScope, or a private daemon's network namespace. It outlives the daemon, so
// that a client can tell a host whose daemon is down from a host that has none.
inline constexpr const char* kScopeName = "scope";
inline constexpr std::string_view kHostScope = "host";

using DirName = std::array<char, 512>;

// Returns an environment variable's value, or null if it is unset or empty.
inline const char* Setting(const char* variable) {
  const char* value = secure_getenv(variable);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

// Returns an empty path, which no system call accepts, if the result is too long.
inline DirName MakeDirName(const char* path, const char* suffix = "") {
  DirName name{};
  const int size = std::snprintf(name.data(), name.size(), "%s%s", path, suffix);
  return static_cast<size_t>(size) < name.size() ? name : DirName{};
}

// Returns VERBSD_RUNTIME_DIR, or else a directory for this user alone.
inline DirName OwnRuntimeDir() {
  if (const char* chosen = Setting("VERBSD_RUNTIME_DIR")) return MakeDirName(chosen);
  // After su, XDG_RUNTIME_DIR can still name the other user's directory.
  const char* session = Setting("XDG_RUNTIME_DIR");
  if (session != nullptr && eaccess(session, W_OK) == 0 && geteuid() != 0) {
    return MakeDirName(session, "/verbsd");
  }
  DirName name{};
  (void)std::snprintf(name.data(), name.size(), "/tmp/verbsd-%u", geteuid());
  return name;
}

// Returns false, with errno set, if the path is too long for a socket address.
inline bool SocketAddress(const char* dir, sockaddr_un& out) {
  out = {.sun_family = AF_UNIX};
  const int size = std::snprintf(out.sun_path, sizeof out.sun_path, "%s/%s", dir, kSocketName);
  errno = ENAMETOOLONG;
  return size < int{sizeof out.sun_path};
}

// Returns a connection to the daemon in `dir`, or -1 and errno.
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

inline bool Answers(const DirName& dir) {
  const int fd = Connect(dir.data());
  if (fd >= 0) close(fd);
  return fd >= 0;
}

inline DirName Within(const DirName& dir, const char* name) {
  return MakeDirName(MakeDirName(dir.data(), "/").data(), name);
}

// Returns the scope of a private daemon in the calling thread's network namespace.
inline DirName NetworkScope() {
  struct stat status {};
  (void)stat("/proc/thread-self/ns/net", &status);
  DirName name{};
  (void)std::snprintf(name.data(), name.size(), "net-%lu", status.st_ino);
  return name;
}

// Returns the contents of the scope file, which are empty if no daemon has used the directory.
inline DirName ScopeOf(const DirName& dir) {
  DirName scope{};
  const int file = open(Within(dir, kScopeName).data(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return scope;
  if (read(file, scope.data(), scope.size() - 1) < 0) scope = {};
  close(file);
  return scope;
}

// Whether the directory belongs to a daemon that reaches other hosts, running or not. systemd
// creates kSystemRuntimeDir before the daemon starts.
inline bool IsHostsDir(const DirName& dir) {
  if (dir == MakeDirName(kSystemRuntimeDir)) return eaccess(kSystemRuntimeDir, F_OK) == 0;
  return ScopeOf(dir).data() == kHostScope;
}

// A private daemon serves one network namespace. It uses the user's directory or, if another daemon
// has that, a subdirectory named after the namespace.
inline DirName PrivateRuntimeDir() {
  const DirName own = OwnRuntimeDir();
  const DirName scope = NetworkScope();
  const DirName inner = Within(own, scope.data());
  if (IsHostsDir(own) || Answers(inner)) return inner;
  // A daemon writes its scope before it listens.
  return Answers(own) && ScopeOf(own) != scope ? inner : own;
}

// A client uses the host's daemon, even while that is down, and otherwise a private one.
inline DirName FindRuntimeDir() {
  const DirName own = OwnRuntimeDir();
  const DirName system = MakeDirName(kSystemRuntimeDir);
  if (Setting("VERBSD_RUNTIME_DIR") == nullptr) {
    if (Answers(system)) return system;
    const bool is_excluded = errno == EACCES;
    if (!is_excluded && IsHostsDir(system) && !(IsHostsDir(own) && Answers(own))) return system;
  }
  return IsHostsDir(own) ? own : PrivateRuntimeDir();
}

// Whether a comma-separated VERBSD_DEVICES lets a process see a device. An empty list shows all.
inline bool IsVisible(std::string_view list, std::string_view device) {
  if (list.empty()) return true;
  for (;;) {
    const size_t comma = std::min(list.find(','), list.size());
    if (std::string_view(list.data(), comma) == device) return true;
    if (comma == list.size()) return false;
    list.remove_prefix(comma + 1);
  }
}

}  // namespace verbsd::abi
