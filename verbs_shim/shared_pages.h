#pragma once

#include <cstdint>

#include "verbs_shim/connection.h"

// With VERBSD_SHARE_PAGES=1, registration moves a region's whole pages onto a memfd that the daemon
// maps too. A region that cannot be moved without risk of losing a write simply is not.
namespace verbsd::shim {

struct Region;

// A registration that the daemon has yet to accept. Unless confirmed, it is undone.
class PendingRegion {
 public:
  PendingRegion(Connection& connection, uint64_t start, uint64_t length, bool may_share);
  PendingRegion(const PendingRegion&) = delete;
  PendingRegion& operator=(const PendingRegion&) = delete;
  ~PendingRegion();

  // -1 if its pages were not moved.
  int shared_pages_fd() const;
  void Confirm(uint32_t handle);

 private:
  Region* region_ = nullptr;
};

// Gives a deregistered region's pages back to the process alone.
void ForgetRegion(const Connection& connection, uint32_t handle);
// The same for all that a device had when it was closed.
void ForgetRegions(const Connection& connection);

// Around fork: a child must get a copy of its parent's memory, not a share in it.
void UnsharePagesBeforeFork();
void ResumeSharingInParent();
void ForgetPagesInChild();

}  // namespace verbsd::shim
