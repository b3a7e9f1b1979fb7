#pragma once

#include <cstdint>

#include "verbs_shim/memory/regions.h"

// glibc's malloc returns memory to the kernel by internal calls that no wrapper sees. This code
// reads malloc's data structures to detect that. Other allocators call munmap and madvise.
namespace verbsd::shim {

// A block that the program is about to free or reallocate.
class HeapBlock {
 public:
  explicit HeapBlock(const void* block);

  // A large block has its own mapping, which `free` unmaps. The range is empty for other blocks.
  abi::PageRange own_mapping() const { return own_mapping_; }
  // Call this after `free`. It revokes the pages that the heaps of the block's arena have lost.
  void CheckHeaps() const;

 private:
  abi::PageRange own_mapping_;
  uint64_t arena_ = 0;  // Zero for the main arena.
};

// Revokes the pages that the main arena's heap has lost by shrinking.
void CheckMainHeap();

// Returns the heap that these pages may be in, or null.
Heap* FindHeap(abi::PageRange pages);
void WatchHeap(const LockedRegions& regions, Region& region, Heap& heap);
void UnwatchHeap(const LockedRegions& regions, Region& region);
void ResetHeapsInChild();

}  // namespace verbsd::shim
