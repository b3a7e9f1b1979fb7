#pragma once

#include <cstdint>

#include "verbs_shim/abi/memory_map.h"
#include "verbs_shim/core/uninterrupted.h"

// What is mapped where in this process.
namespace verbsd::shim {

// An open /proc/self/maps, or with `with_flags` smaps, which costs a walk of the page tables.
class MemoryMap {
 public:
  explicit MemoryMap(bool with_flags = false);
  MemoryMap(const MemoryMap&) = delete;
  MemoryMap& operator=(const MemoryMap&) = delete;
  ~MemoryMap();

  // -1 and errno if it could not be opened. It then shows nothing.
  int fd() const { return fd_; }
  abi::VmaReader Within(abi::PageRange range) const { return {fd_, range, with_flags_}; }

 private:
  Uninterrupted uninterrupted_;
  bool with_flags_;
  int fd_;
};

// Whether the process may read all of these pages, and write them too if `write`. Faults them in,
// as pinning would, so that a worker does not have to.
bool IsAccessible(abi::PageRange pages, bool write);

}  // namespace verbsd::shim
