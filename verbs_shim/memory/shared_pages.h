#pragma once

#include "verbs_shim/memory/regions.h"

// With VERBSD_SHARE_PAGES=1, registration moves an MR's whole pages onto a memfd that the daemon
// also maps. The pages stay where they are if moving them might lose a write.
namespace verbsd::shim {

// Moves an MR's pages if it may, after which `region.file` is open. Make one before the daemon
// learns of the MR, and keep it until the MR is in the index: other registrations and forks wait
// for it.
class PageMove {
 public:
  explicit PageMove(Region& region);
  PageMove(PageMove&&) = delete;
  ~PageMove();

 private:
  bool enabled_;
};

// Makes an MR's pages private again. The daemon must already have stopped using its mapping.
void ReleaseSharedPages(const LockedRegions& regions, Region& region);

// Makes the pages of the MRs that overlap a range private, and has the daemon use /proc/self/mem.
// Call it before fork, mremap or madvise, which treat shared memory differently from private.
void UnsharePages(abi::PageRange range = {0, UINT64_MAX});
void UnsharePages(const LockedRegions& regions, Region& region);

// No pages are shared during a fork, in which other libraries' handlers may register memory.
void SuspendSharing();
void ResumeSharingInParent();
void ResumeSharingInChild();

}  // namespace verbsd::shim
