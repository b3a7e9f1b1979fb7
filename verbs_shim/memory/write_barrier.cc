#include "verbs_shim/memory/write_barrier.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "verbs_shim/core/support.h"
#include "verbs_shim/core/valgrind.h"

namespace verbsd::shim {
namespace {

// UFFD_USER_MODE_ONLY needs no privilege, but would make other threads' system calls fail.
int OpenUserfaultfd() {
  // Valgrind runs one thread at a time, so a thread that was held would hold this one too.
  if (IsUnderValgrind()) return -1;
  const long fd = RawSyscall(SYS_userfaultfd, O_CLOEXEC);
  if (fd >= 0) return static_cast<int>(fd);
  const int device = open("/dev/userfaultfd", O_RDWR | O_CLOEXEC);
  if (device < 0) return -1;
  const int made = ioctl(device, USERFAULTFD_IOC_NEW, O_CLOEXEC);
  close(device);
  return made;
}

}  // namespace

// Only pages that are present can be write-protected, so they are faulted in first.
WriteBarrier::WriteBarrier(abi::PageRange pages) : pages_(pages), fd_(OpenUserfaultfd()) {
  const uffdio_range range{pages.begin, pages.size()};
  uffdio_api api{.api = UFFD_API};
  uffdio_register registration{range, UFFDIO_REGISTER_MODE_WP};
  uffdio_writeprotect protection{range, UFFDIO_WRITEPROTECT_MODE_WP};
  holds_ = fd_ >= 0 && ioctl(fd_, UFFDIO_API, &api) == 0 &&
           RawSyscall(SYS_madvise, pages.begin, pages.size(), MADV_POPULATE_WRITE) == 0 &&
           ioctl(fd_, UFFDIO_REGISTER, &registration) == 0 &&
           ioctl(fd_, UFFDIO_WRITEPROTECT, &protection) == 0;
}

// Closing the descriptor would do the same, but a child that is being spawned may have a copy.
WriteBarrier::~WriteBarrier() {
  if (fd_ < 0) return;
  uffdio_range range{pages_.begin, pages_.size()};
  uffdio_writeprotect unprotection{range};
  ioctl(fd_, UFFDIO_WRITEPROTECT, &unprotection);
  ioctl(fd_, UFFDIO_WAKE, &range);
  close(fd_);
}

}  // namespace verbsd::shim
