#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/netlink.h>
#include <rdma/ib_user_verbs.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdarg>
#include <optional>

#include "verbs_shim/core/files.h"
#include "verbs_shim/verbs/cm_channel.h"
#include "verbs_shim/verbs/device.h"

// Wrappers for libc's functions that take a descriptor. They run in signal handlers, in vfork
// children and before constructors, so for an untracked descriptor they only look it up.
namespace verbsd::shim {
namespace {

// Returns an errno, or nothing if the descriptor turns out to have no File.
std::optional<int> WriteCommand(int fd, std::span<const uint8_t> written) {
  ino_t inode = 0;
  {
    const Uninterrupted uninterrupted;
    const FileRef file(fd);
    if (!file) return std::nullopt;
    const bool is_cm = file->kind() == File::Kind::kCmChannel;
    if (!is_cm || !static_cast<CmChannel&>(*file).MustWait(written)) return file->Execute(written);
    inode = file->inode();
  }
  return CmChannel::GetEvent(fd, inode, written);
}

template <typename Status>
int AfterFstat(int result, int fd, Status* status) {
  if (result != 0) return result;
  if (const FileRef file{fd}) {
    status->st_mode = S_IFCHR | 0666;
    status->st_rdev = file->device_number();
  }
  return 0;
}

}  // namespace
}  // namespace verbsd::shim

using namespace verbsd;

#pragma GCC visibility push(default)
extern "C" {

ssize_t write(int fd, const void* data, size_t size) {
  if (shim::files.Get(fd) != nullptr) {
    const auto error = shim::WriteCommand(fd, {static_cast<const uint8_t*>(data), size});
    if (error.has_value()) return *error == 0 ? static_cast<ssize_t>(size) : shim::FailWith(*error);
  }
  // The program never opened a PrivateFd, so it is writing to a descriptor that it has closed.
  if (shim::IsPrivateFd(fd)) return shim::FailWith(EBADF);
  return VERBSD_NEXT(write)(fd, data, size);
}

// End of file on an event pipe means that the daemon has died.
ssize_t read(int fd, void* data, size_t size) {
  if (size == sizeof(ib_uverbs_comp_event_desc)) shim::Doorbell::OnReading(fd);
  const ssize_t result = VERBSD_NEXT(read)(fd, data, size);
  const ib_uverbs_async_event_desc fatal{.event_type = IBV_EVENT_DEVICE_FATAL};
  const bool has_event_size = size == sizeof fatal || size == sizeof(ib_uverbs_comp_event_desc);
  if (result != 0 || !has_event_size) return result;
  // libibverbs will report failure, and its caller must not retry because of a stale errno.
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

int dup(int fd) noexcept { return shim::AfterDup(fd, VERBSD_NEXT(dup)(fd)); }

int dup2(int fd, int to) noexcept { return shim::AfterDup(fd, VERBSD_NEXT(dup2)(fd, to)); }

int dup3(int fd, int to, int flags) noexcept {
  return shim::AfterDup(fd, VERBSD_NEXT(dup3)(fd, to, flags));
}

// `suffix` is empty, or 64 for the large-file forms. Programs for glibc before 2.33 call __fxstat.
#define VERBSD_WRAP_DESCRIPTORS(suffix)                                                            \
  int fcntl##suffix(int fd, int command, ...) {                                                    \
    va_list rest;                                                                                  \
    va_start(rest, command);                                                                       \
    void* argument = va_arg(rest, void*);                                                          \
    va_end(rest);                                                                                  \
    const int result = VERBSD_NEXT(fcntl##suffix)(fd, command, argument);                          \
    return command == F_DUPFD || command == F_DUPFD_CLOEXEC ? shim::AfterDup(fd, result) : result; \
  }                                                                                                \
  int fstat##suffix(int fd, struct stat##suffix* out) noexcept {                                   \
    return shim::AfterFstat(VERBSD_NEXT(fstat##suffix)(fd, out), fd, out);                         \
  }                                                                                                \
  int __fxstat##suffix(int, int fd, struct stat##suffix* out) { return fstat##suffix(fd, out); }
VERBSD_WRAP_DESCRIPTORS()
VERBSD_WRAP_DESCRIPTORS(64)

// libibverbs looks in sysfs only if it cannot open an RDMA netlink socket.
int socket(int domain, int type, int protocol) noexcept {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA) return shim::FailWith(EPROTONOSUPPORT);
  return VERBSD_NEXT(socket)(domain, type, protocol);
}

}  // extern "C"
#pragma GCC visibility pop
