#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/ib_user_verbs.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdarg>

#include "verbs_shim/core/files.h"
#include "verbs_shim/verbs/cm_channel.h"
#include "verbs_shim/verbs/device.h"

// The C library's functions that take a descriptor. They run in signal handlers, in vfork children
// and before constructors, so for a descriptor that is not ours they only look it up.
namespace verbsd::shim {
namespace {

// Returns an errno, or -1 if the descriptor turns out not to be ours.
int WriteCommand(int fd, std::span<const uint8_t> written) {
  ino_t inode = 0;
  {
    const Uninterrupted uninterrupted;
    const FileRef file(fd);
    if (!file) return -1;
    if (file->kind() != File::Kind::kCmChannel || !static_cast<CmChannel&>(*file).MustWait(written))
      return file->Execute(written);
    inode = file->inode();
  }
  return CmChannel::GetEvent(fd, inode, written);
}

template <typename Status>
int AsDevice(int result, int fd, Status* status) {
  if (result != 0) return result;
  if (const FileRef file{fd}) {
    status->st_mode = S_IFCHR | 0666;
    status->st_rdev = file->device_number();
  }
  return 0;
}

int Duplicated(int from, int to) {
  if (to >= 0 && to != from) {
    OnClosing(to);
    OnDuplicated(from, to);
  }
  return to;
}

int Control(int result, int fd, int command) {
  return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? Duplicated(fd, result) : result;
}

// Looking a function up is not safe in a signal handler, so do it now for those that one may call.
[[gnu::constructor]] void FindSignalSafeFunctions() {
  const int saved_errno = errno;
  (void)!write(-1, "", 0);
  (void)!read(-1, nullptr, 0);
  close(-1);
  dup2(-1, -1);
  errno = saved_errno;
}

}  // namespace
}  // namespace verbsd::shim

using namespace verbsd;

#pragma GCC visibility push(default)
extern "C" {

ssize_t write(int fd, const void* data, size_t size) {
  if (shim::files.Get(fd) != nullptr) {
    const int error = shim::WriteCommand(fd, {static_cast<const uint8_t*>(data), size});
    if (error >= 0) return error == 0 ? static_cast<ssize_t>(size) : shim::FailWith(error);
  }
  // The program never opened it, so it means a descriptor that it has closed.
  if (shim::IsPrivate(fd)) return shim::FailWith(EBADF);
  return VERBSD_NEXT(write)(fd, data, size);
}

// A daemon that is killed cannot say so, but its end of each event pipe closes.
ssize_t read(int fd, void* data, size_t size) {
  const ssize_t result = VERBSD_NEXT(read)(fd, data, size);
  const ib_uverbs_async_event_desc fatal{.event_type = IBV_EVENT_DEVICE_FATAL};
  if (result != 0 || (size != sizeof fatal && size != sizeof(ib_uverbs_comp_event_desc)))
    return result;
  // libibverbs will report failure, and its caller must not find an EAGAIN from before.
  if (errno == EAGAIN || errno == EINTR) errno = EIO;
  if (size != sizeof fatal || !shim::Device::TakeFatalEvent(fd)) return 0;
  std::memcpy(data, &fatal, sizeof fatal);
  return sizeof fatal;
}

int close(int fd) {
  shim::ReleaseIfLast(fd);
  shim::OnClosing(fd);
  return VERBSD_NEXT(close)(fd);
}

int close_range(unsigned first, unsigned last, int flags) noexcept {
  if (!(flags & CLOSE_RANGE_CLOEXEC)) shim::OnClosingRange(first, last);
  return VERBSD_NEXT(close_range)(first, last, flags);
}

void closefrom(int first) noexcept {
  shim::OnClosingRange(static_cast<unsigned>(std::max(first, 0)), ~0U);
  VERBSD_NEXT(closefrom)(first);
}

int dup(int fd) noexcept { return shim::Duplicated(fd, VERBSD_NEXT(dup)(fd)); }

int dup2(int fd, int to) noexcept { return shim::Duplicated(fd, VERBSD_NEXT(dup2)(fd, to)); }

int dup3(int fd, int to, int flags) noexcept {
  return shim::Duplicated(fd, VERBSD_NEXT(dup3)(fd, to, flags));
}

#define VERBSD_WRAP_FCNTL(name)                                                  \
  int name(int fd, int command, ...) {                                           \
    va_list rest;                                                                \
    va_start(rest, command);                                                     \
    void* argument = va_arg(rest, void*);                                        \
    va_end(rest);                                                                \
    return shim::Control(VERBSD_NEXT(name)(fd, command, argument), fd, command); \
  }
VERBSD_WRAP_FCNTL(fcntl)
VERBSD_WRAP_FCNTL(fcntl64)

int fstat(int fd, struct stat* status) noexcept {
  return shim::AsDevice(VERBSD_NEXT(fstat)(fd, status), fd, status);
}

int fstat64(int fd, struct stat64* status) noexcept {
  return shim::AsDevice(VERBSD_NEXT(fstat64)(fd, status), fd, status);
}

// What programs built against a C library before 2.33 call.
int __fxstat(int /*version*/, int fd, struct stat* status) { return fstat(fd, status); }
int __fxstat64(int /*version*/, int fd, struct stat64* status) { return fstat64(fd, status); }

// libibverbs looks in sysfs only if it cannot ask the kernel.
int socket(int domain, int type, int protocol) noexcept {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA) return shim::FailWith(EPROTONOSUPPORT);
  return VERBSD_NEXT(socket)(domain, type, protocol);
}

}  // extern "C"
#pragma GCC visibility pop
