#pragma once

#include <cstdint>
#include <optional>

#include "verbs_shim/memory/regions.h"

namespace verbsd::shim {

// Takes pages out of the regions that have them. A kernel device pins a region's pages, so it never
// touches what is mapped at their addresses later. The daemon goes by address, so it must be told.
//
// One is made before a call that may unmap the pages, since another thread can map them again as
// soon as that is done. Afterwards it can give back those that turn out to have stayed.
class Revocation {
 public:
  explicit Revocation(abi::PageRange pages);
  Revocation(const Revocation&) = delete;
  Revocation& operator=(const Revocation&) = delete;
  ~Revocation();

  void Restore(abi::PageRange stayed) const;
  void RestoreAll() const { Restore(pages_); }

 private:
  bool IsCoveredByAnOuterOne() const;

  abi::PageRange pages_;
  uint64_t serial_ = 0;  // Zero if no region had any of the pages.
  const Revocation* outer_ = nullptr;
  std::optional<Uninterrupted> uninterrupted_;
};

// The same for pages that have gone for certain.
inline void Revoke(abi::PageRange pages) { const Revocation final(pages); }
// The same for one region. False if it had none of them left.
bool Revoke(const LockedRegions& locked, Region& region, abi::PageRange pages);

// Returns once no access to an on-demand region can still go by these pages' former protection.
void AwaitProtectionChange(abi::PageRange pages);

}  // namespace verbsd::shim
