#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <memory>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "protocol/failure.h"
#include "protocol/verbs/address_space.h"
#include "protocol/verbs/work_request.h"

namespace verbsd::verbs {

struct Region {
  uint32_t pd = 0;
  uint32_t access = 0;  // ibv_access_flags
  uint64_t iova = 0;    // The address of the first byte, as WRs give it.
  uint64_t length = 0;
  Location start;
};

// The PD and QP through which a key is used.
struct Accessor {
  uint32_t pd = 0;
  wire::QpNumber qp{};
};

enum class KeyFault : uint8_t { kUnknown, kOtherOwner, kAccess, kWrap, kBounds };

// The memory regions and windows of one device context (IBTA 10.6). A key is a 24-bit index and an
// 8-bit tag. The owner picks keys at random, so a stale key finds nothing; a window changes its tag
// when it is bound.
class KeyTable {
 public:
  // Returns whether two keys name the same MR or window, whatever their tags.
  static bool IsSameKey(MemoryKey one, MemoryKey other) { return Index(one) == Index(other); }

  bool IsFree(MemoryKey key) const;
  // The result is null if there is none, and is valid until a region is added or removed.
  const Region* FindRegion(MemoryKey key) const;

  void AddRegion(MemoryKey key, const Region& region);
  // Refuses with EBUSY if a window is bound to it.
  void RemoveRegion(MemoryKey key);
  void UnshareRegion(MemoryKey key);
  void FilterRegion(MemoryKey key, const PageFilter& filter);

  void AddWindow(MemoryKey key, uint32_t pd, ibv_mw_type type);
  void RemoveWindow(MemoryKey key);

  Failure<const char*> Bind(Accessor who, const WindowBinding& binding);
  Failure<const char*> Invalidate(Accessor who, MemoryKey key);
  // A type 2B window outlives the QP that bound it. It then serves no QP, not even a later one with
  // the same number, and any QP of its PD may invalidate it.
  void ForgetQp(wire::QpNumber qp);

  // `access` is the rights needed. Reading through an L_Key needs none.
  std::optional<Location> Local(uint32_t pd, MemoryKey lkey, uint64_t iova, uint64_t length,
                                unsigned access) const;
  std::optional<Location> Remote(Accessor who, MemoryKey rkey, uint64_t iova, uint64_t length,
                                 unsigned access) const;
  // Returns why Remote refused an access.
  KeyFault DiagnoseRemote(Accessor who, MemoryKey rkey, uint64_t iova, uint64_t length,
                          unsigned access) const;

 private:
  struct RegionEntry {
    MemoryKey key{};
    Region region;
    uint32_t windows = 0;
  };

  struct Binder {};

  struct Window {
    MemoryKey key{};
    uint32_t pd = 0;
    ibv_mw_type type = IBV_MW_TYPE_1;
    std::optional<MemoryKey> region_key;  // Set while it is bound.
    wire::QpNumber qp{};
    std::weak_ptr<Binder> binder;  // It expires when that QP is destroyed.
    uint32_t access = 0;
    uint64_t iova = 0;
    uint64_t region_iova = 0;
    uint64_t length = 0;

    bool Serves(wire::QpNumber user) const {
      return type == IBV_MW_TYPE_1 || (user == qp && !binder.expired());
    }
  };

  static uint32_t Index(MemoryKey key) { return ToInteger(key) >> 8; }
  Failure<const char*> CheckTarget(uint32_t pd, const WindowBinding& binding) const;
  void Unbind(Window& window);

  absl::flat_hash_map<uint32_t, RegionEntry> regions_;
  absl::flat_hash_map<uint32_t, Window> windows_;
  absl::flat_hash_map<wire::QpNumber, std::shared_ptr<Binder>> binders_;
  mutable const RegionEntry* last_found_ = nullptr;  // The packets of a burst mostly share a key.
};

}  // namespace verbsd::verbs
