#include "verbs_shim/memory/revocation.h"

namespace verbsd::shim {
namespace {

constinit uint64_t last_serial = 0;  // LockedRegions guards it.

[[gnu::tls_model("initial-exec")]] constinit thread_local const Revocation* innermost = nullptr;

}  // namespace

bool Revoke(const LockedRegions& /*locked*/, Region& region, abi::PageRange pages, bool gone) {
  const abi::PageRange lost = region.remaining.Intersection(pages);
  if (region.on_demand || lost.empty()) return false;
  region.NotifyDaemon(abi::Call::kRevokePages, lost);
  region.placer.PlaceAll(gone ? lost : abi::PageRange{});
  region.last_revocation = 0;
  region.remaining_before = region.remaining;
  // Only the daemon keeps track of holes in the middle.
  if (lost.begin == region.remaining.begin) {
    region.remaining.begin = lost.end;
  } else if (lost.end == region.remaining.end) {
    region.remaining.end = lost.begin;
  }
  return true;
}

// The lock is not held during the program's call, in which a library's memory hook may call verbs.
Revocation::Revocation(abi::PageRange pages, bool gone) : pages_(pages) {
  if (pages.empty() || !HasRegions() || IsCoveredByAnOuterOne()) return;
  const LockedRegions regions;
  regions.ForEach(pages, [&](Region& region) {
    if (!Revoke(regions, region, pages, gone)) return;
    if (serial_ == 0) serial_ = ++last_serial;
    region.last_revocation = serial_;
  });
  if (serial_ == 0) return;
  uninterrupted_.emplace();
  outer_ = std::exchange(innermost, this);
}

Revocation::~Revocation() {
  if (serial_ != 0) innermost = outer_;
}

// Where a library has hooked munmap and then calls syscall, one call passes through two wrappers.
bool Revocation::IsCoveredByAnOuterOne() const {
  for (const Revocation* outer = innermost; outer != nullptr; outer = outer->outer_) {
    if (outer->pages_.Intersection(pages_).size() == pages_.size()) return true;
  }
  return false;
}

void Revocation::Restore(abi::PageRange still_mapped) const {
  if (serial_ == 0) return;
  LockedRegions().ForEach(still_mapped.Intersection(pages_), [&](Region& region) {
    if (region.last_revocation != serial_) return;
    region.NotifyDaemon(abi::Call::kRestorePages, still_mapped);
    region.remaining = region.remaining_before;
  });
}

}  // namespace verbsd::shim
