#pragma once

#include <cstdint>

#include "verbs_shim/memory/regions.h"

// The C library's malloc gives memory back to the kernel by calls that no wrapper sees. This reads
// as much of its layout as it takes to know when it does. Other allocators call munmap and madvise.
namespace verbsd::shim {

// A block that the program is about to free or reallocate.
class HeapBlock {
 public:
  explicit HeapBlock(const void* block);

  // A large block has a mapping to itself, which goes with it. Empty for any other.
  abi::PageRange own_mapping() const { return own_mapping_; }
  // Once it has been freed: revokes whatever its arena's heaps have shrunk by.
  void CheckHeaps() const;

 private:
  abi::PageRange own_mapping_;
  uint64_t arena_ = 0;  // Zero for the main arena.
};

// Revokes whatever the main arena's heap has shrunk by.
void CheckMainHeap();

// The heap that these pages may be in, or null.
Heap* FindHeap(abi::PageRange pages);
void WatchHeap(const LockedRegions& regions, Region& region, Heap& heap);
void UnwatchHeap(const LockedRegions& regions, Region& region);
void ResetHeapsInChild();

}  // namespace verbsd::shim
