#include "verbs_shim/memory/mappings.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "verbs_shim/core/support.h"

namespace verbsd::shim {

MemoryMap::MemoryMap(bool with_flags)
    : with_flags_(with_flags),
      fd_(open(with_flags ? "/proc/self/smaps" : "/proc/self/maps", O_RDONLY | O_CLOEXEC)) {}

MemoryMap::~MemoryMap() {
  if (fd_ >= 0) close(fd_);
}

bool IsAccessible(abi::PageRange pages, bool write) {
  const int advice = write ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
  if (BareSyscall(SYS_madvise, pages.begin, pages.size(), advice) == 0) return true;
  // Linux has known this advice since 5.14. If it does, it takes it for an empty range.
  if (BareSyscall(SYS_madvise, pages.begin, 0, advice) == 0) return false;
  const int needed = PROT_READ | (write ? PROT_WRITE : 0);
  return MemoryMap().Within(pages).SizeAllowing(needed) == pages.size();
}

}  // namespace verbsd::shim
