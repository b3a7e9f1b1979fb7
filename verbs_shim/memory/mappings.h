#pragma once

#include <fcntl.h>

#include "verbs_shim/abi/memory_map.h"
#include "verbs_shim/core/uninterrupted.h"

namespace verbsd::shim {

// An open /proc/self/maps, or with `with_flags` smaps, which costs a walk of the page tables.
class MemoryMap {
 public:
  explicit MemoryMap(bool with_flags = false)
      : with_flags_(with_flags),
        fd_(open(with_flags ? "/proc/self/smaps" : "/proc/self/maps", O_RDONLY | O_CLOEXEC)) {}
  ~MemoryMap() {
    if (fd_ >= 0) close(fd_);
  }

  // Returns -1, with errno set, if the file could not be opened. The map is then empty.
  int fd() const { return fd_; }
  abi::VmaReader Within(abi::PageRange range) const { return {fd_, range, with_flags_}; }

 private:
  Uninterrupted uninterrupted_;
  bool with_flags_;
  int fd_;
};

}  // namespace verbsd::shim
