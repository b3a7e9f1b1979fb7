#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdarg>
#include <optional>

#include "verbs_shim/core/files.h"
#include "verbs_shim/verbs/async_events.h"
#include "verbs_shim/verbs/cm_channel.h"
#include "verbs_shim/verbs/device.h"

// Wrappers for libc's functions that take a descriptor. They run in signal handlers, in vfork
// children and before constructors, so for an untracked descriptor they only look it up.
namespace verbsd::shim {
namespace {

auto* NextWrite() { return VERBSD_NEXT(write); }
auto* NextRead() { return VERBSD_NEXT(read); }
auto* NextClose() { return VERBSD_NEXT(close); }
auto* NextDup2() { return VERBSD_NEXT(dup2); }

// dlsym is not safe in a signal handler, so call it now for the wrappers that one may use.
[[gnu::constructor]] void ResolveDescriptorFunctions() {
  const int saved_errno = errno;
  NextWrite();
  NextRead();
  NextClose();
  NextDup2();
  errno = saved_errno;
}

// Returns an errno, or nothing if the descriptor turns out to have no File.
std::optional<int> WriteCommand(int fd, std::span<const uint8_t> written) {
  uint64_t serial = 0;
  {
    const Uninterrupted uninterrupted;
    const FileRef file(fd);
    if (!file) return std::nullopt;
    const bool is_cm = file->kind() == File::Kind::kCmChannel;
    if (!is_cm || !static_cast<CmChannel&>(*file).MustWait(written))
      return file->Write(fd, written);
    serial = file->serial();
  }
  return CmChannel::GetEvent(fd, serial, written);
}

template <typename Status>
int AfterFstat(int result, int fd, Status* status) {
  if (result != 0) return result;
  if (const FileRef file(fd); file && file->device_number() != 0) {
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
  return shim::NextWrite()(fd, data, size);
}

ssize_t read(int fd, void* data, size_t size) {
  if (ib_uverbs_async_event_desc event; size == sizeof event && shim::files.Get(fd) != nullptr) {
    shim::Device::ReopenForEvents(fd);
    if (const auto error = shim::AsyncEvents::Read(fd, event)) {
      if (*error != 0) return shim::FailWith(*error);
      std::memcpy(data, &event, sizeof event);
      return sizeof event;
    }
  }
  if (size != sizeof(ib_uverbs_comp_event_desc)) return shim::NextRead()(fd, data, size);
  shim::Doorbell::OnReading(fd);
  const ssize_t result = shim::NextRead()(fd, data, size);
  // End of file on a completion channel means that the daemon has died. libibverbs will report
  // failure, and its caller must not retry because of a stale errno.
  if (result == 0 && (errno == EAGAIN || errno == EINTR)) errno = EIO;
  return result;
}

int close(int fd) {
  if (shim::IsSpared(fd)) return shim::FailWith(EBADF);
  shim::ReleaseIfLast(fd);
  shim::OnClosing(fd);
  return shim::NextClose()(fd);
}

// glibc has these two from 2.34. On an older one, a program that looks them up finds only ours.
int close_range(unsigned first, unsigned last, int flags) noexcept {
  if (!(flags & CLOSE_RANGE_CLOEXEC)) shim::OnClosingRange(first, last);
  if (flags == 0 && first <= last) {
    first = shim::CloseAroundPrivateFds(first, last);
    if (first > last) return 0;
  }
  if (const auto next = VERBSD_NEXT(close_range)) return next(first, last, flags);
  return static_cast<int>(shim::RawSyscall(SYS_close_range, first, last, flags));
}

void closefrom(int lowest) noexcept {
  const auto first = static_cast<unsigned>(std::max(lowest, 0));
  shim::OnClosingRange(first, ~0U);
  const auto rest = static_cast<int>(shim::CloseAroundPrivateFds(first, ~0U));
  if (const auto next = VERBSD_NEXT(closefrom)) return next(rest);
  if (shim::RawSyscall(SYS_close_range, rest, ~0U, 0) == 0) return;
  for (int fd = getdtablesize() - 1; fd >= rest; --fd) shim::RawSyscall(SYS_close, fd);
}

int dup(int fd) noexcept { return shim::AfterDup(fd, VERBSD_NEXT(dup)(fd)); }

int dup2(int fd, int to) noexcept {
  shim::Vacate(to);
  return shim::AfterDup(fd, shim::NextDup2()(fd, to));
}

int dup3(int fd, int to, int flags) noexcept {
  shim::Vacate(to);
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
  int __fxstat##suffix(int, int fd, struct stat##suffix* out) { return fstat##suffix(fd, out); }   \
  int fstat##suffix(int fd, struct stat##suffix* out) noexcept {                                   \
    return shim::AfterFstat(VERBSD_NEXT_STAT(fstat##suffix, __fxstat##suffix, fd, out), fd, out);  \
  }
VERBSD_WRAP_DESCRIPTORS()
VERBSD_WRAP_DESCRIPTORS(64)

}  // extern "C"
#pragma GCC visibility pop
