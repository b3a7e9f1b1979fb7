#pragma once

#include "verbs_shim/memory/regions.h"

// With VERBSD_SHARE_PAGES=1, registration moves a region's whole pages onto a memfd that the daemon
// maps too. A region that cannot be moved without risk of losing a write simply is not.
namespace verbsd::shim {

// For a region that the daemon has yet to hear of. If they were moved, its `file` is open.
void SharePages(Region& region);
// Gives the pages of a region that has ended back to the process alone.
void ReleaseSharedPages(const LockedRegions& regions, Region& region);

// Has the live regions that overlap a range go back to the memory descriptor. It comes before a
// call that treats shared memory differently from private: fork, mremap or madvise.
void UnsharePages(abi::PageRange range = {0, UINT64_MAX});
void UnsharePages(const LockedRegions& regions, Region& region);

// Around fork, whose other handlers may register memory.
void SuspendSharing();
void ResumeSharingInParent();
void ResumeSharingInChild();

}  // namespace verbsd::shim
