#pragma once

#include <cstdint>
#include <optional>

#include "verbs_shim/memory/regions.h"

namespace verbsd::shim {

// Removes pages from the MRs that contain them. A kernel driver pins an MR's pages, so it never
// touches what is later mapped at their addresses. The daemon accesses memory by address, so it
// must be told. Construct a Revocation before a call that may unmap pages, since another thread can
// reuse the addresses as soon as the call ends. Afterwards, restore those that are still mapped.
class Revocation {
 public:
  // With `gone`, the pages have been unmapped already, and others may be in their place.
  explicit Revocation(abi::PageRange pages, bool gone = false);
  ~Revocation();

  bool took_pages() const { return serial_ != 0; }
  void Restore(abi::PageRange still_mapped) const;
  void RestoreAll() const { Restore(pages_); }

 private:
  bool IsCoveredByAnOuterOne() const;

  abi::PageRange pages_;
  uint64_t serial_ = 0;  // Zero if no MR had any of the pages.
  const Revocation* outer_ = nullptr;
  std::optional<Uninterrupted> uninterrupted_;
};

// Revokes pages that have been unmapped, and returns whether an MR still had any of them.
inline bool Revoke(abi::PageRange pages) { return Revocation(pages, /*gone=*/true).took_pages(); }
// Revokes pages from one MR, and returns whether it still had any of them.
bool Revoke(const LockedRegions& locked, Region& region, abi::PageRange pages, bool gone);

}  // namespace verbsd::shim
