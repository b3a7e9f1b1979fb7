#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <memory>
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
// Each process that has the shim holds a read lock on this file, which keeps a private daemon
// alive.
inline constexpr const char* kLeaseName = "lease";

// A path of any length. It is on the heap, since the shim runs on its program's stacks, which may
// be small. Without memory it is empty, which no system call accepts.
class DirName {
 public:
  DirName() = default;

  [[gnu::format(printf, 1, 2)]] static DirName Format(const char* format, ...) {
    va_list arguments;
    va_start(arguments, format);
    DirName name;
    if (char* text = nullptr; vasprintf(&text, format, arguments) >= 0) name.text_.reset(text);
    va_end(arguments);
    return name;
  }

  const char* data() const { return text_ ? text_.get() : ""; }
  bool operator==(const DirName& other) const { return std::strcmp(data(), other.data()) == 0; }

 private:
  struct Free {
    void operator()(char* text) const { std::free(text); }
  };

  std::unique_ptr<char, Free> text_;
};

// Returns an environment variable's value, or null if it is unset or empty.
inline const char* Setting(const char* variable) {
  const char* value = secure_getenv(variable);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

inline DirName MakeDirName(const char* path, const char* suffix = "") {
  return DirName::Format("%s%s", path, suffix);
}

// Calls `call`, which is connect or bind, with the address of the control socket in `dir`, and
// returns its result. An address holds only 107 bytes, so a longer path goes through a descriptor
// of `dir`.
inline int CallAtSocket(auto call, int socket, const char* dir) {
  sockaddr_un address{.sun_family = AF_UNIX};
  constexpr int kRoom = sizeof address.sun_path;
  int held = -1;
  if (std::snprintf(address.sun_path, kRoom, "%s/%s", dir, kSocketName) >= kRoom) {
    held = open(dir, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (held < 0) return -1;
    (void)std::snprintf(address.sun_path, kRoom, "/proc/thread-self/fd/%d/%s", held, kSocketName);
  }
  const int result = call(socket, reinterpret_cast<const sockaddr*>(&address), sizeof address);
  if (held >= 0) close(held);
  return result;
}

// Returns a connection to the daemon in `dir`, or -1 and errno.
inline int Connect(const char* dir) {
  const int fd = Renumber(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0));
  if (fd < 0) return -1;
  while (CallAtSocket(connect, fd, dir) != 0) {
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

// A container with a read-only root has no /tmp to write to, but it has a /dev/shm.
inline const char* TemporaryDir() { return eaccess("/tmp", W_OK) == 0 ? "/tmp" : "/dev/shm"; }

// Returns VERBSD_RUNTIME_DIR, or else a directory for this user alone.
inline DirName OwnRuntimeDir() {
  if (const char* chosen = Setting("VERBSD_RUNTIME_DIR")) return MakeDirName(chosen);
  // After su, XDG_RUNTIME_DIR can still name the other user's directory.
  const char* session = Setting("XDG_RUNTIME_DIR");
  if (session != nullptr && eaccess(session, W_OK) == 0 && geteuid() != 0) {
    return MakeDirName(session, "/verbsd");
  }
  DirName usual = DirName::Format("/tmp/verbsd-%u", geteuid());
  DirName writable = DirName::Format("%s/verbsd-%u", TemporaryDir(), geteuid());
  if (usual == writable || eaccess(usual.data(), W_OK) == 0 || Answers(usual)) return usual;
  return writable;
}

inline DirName Within(const DirName& dir, const char* name) {
  return DirName::Format("%s/%s", dir.data(), name);
}

// Returns the scope of a private daemon in the calling thread's network namespace.
inline DirName NetworkScope() {
  struct stat space {};
  struct stat link {};
  (void)stat("/proc/thread-self/ns/net", &space);
  (void)lstat("/proc/thread-self/ns/net", &link);
  // An older gVisor has no file system of namespaces, and gives each thread another number.
  return DirName::Format("net-%lu", space.st_dev != link.st_dev ? space.st_ino : 0);
}

// Returns the contents of the scope file, which are empty if no daemon has used the directory.
inline DirName ScopeOf(const DirName& dir) {
  const int file = open(Within(dir, kScopeName).data(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) return {};
  std::array<char, 32> scope{};
  if (read(file, scope.data(), scope.size() - 1) < 0) scope = {};
  close(file);
  return MakeDirName(scope.data());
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
  DirName own = OwnRuntimeDir();
  const DirName scope = NetworkScope();
  DirName inner = Within(own, scope.data());
  if (IsHostsDir(own) || Answers(inner)) return inner;
  // A daemon writes its scope before it listens.
  if (Answers(own) && ScopeOf(own) != scope) return inner;
  return own;
}

// A client uses the host's daemon, even while that is down, and otherwise a private one.
inline DirName FindRuntimeDir() {
  DirName own = OwnRuntimeDir();
  DirName system = MakeDirName(kSystemRuntimeDir);
  if (Setting("VERBSD_RUNTIME_DIR") == nullptr) {
    if (Answers(system)) return system;
    const bool is_excluded = errno == EACCES;
    if (!is_excluded && IsHostsDir(system) && !(IsHostsDir(own) && Answers(own))) return system;
  }
  if (IsHostsDir(own)) return own;
  return PrivateRuntimeDir();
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
