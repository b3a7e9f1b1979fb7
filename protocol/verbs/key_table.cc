#include "protocol/verbs/key_table.h"

#include "protocol/assert.h"

namespace verbsd::verbs {
namespace {

// Written so that no sum can wrap.
bool Contains(uint64_t start, uint64_t size, uint64_t iova, uint64_t length) {
  return iova >= start && length <= size && iova - start <= size - length;
}

bool Grants(unsigned granted, unsigned needed) { return (granted & needed) == needed; }

}  // namespace

bool KeyTable::IsFree(MemoryKey key) const {
  return Index(key) != 0 && !regions_.contains(Index(key)) && !windows_.contains(Index(key));
}

void KeyTable::AddRegion(MemoryKey key, const Region& region) {
  VERBSD_ASSERT(IsFree(key));
  last_found_ = nullptr;
  regions_[Index(key)] = {.key = key, .region = region};
}

void KeyTable::RemoveRegion(MemoryKey key) {
  if (regions_.at(Index(key)).windows != 0) Refuse(EBUSY, "a memory window is bound to the region");
  last_found_ = nullptr;
  regions_.erase(Index(key));
}

void KeyTable::UnshareRegion(MemoryKey key) { regions_.at(Index(key)).region.start.pages = {}; }

void KeyTable::FilterRegion(MemoryKey key, const PageFilter& filter) {
  regions_.at(Index(key)).region.start.filter = &filter;
}

void KeyTable::AddWindow(MemoryKey key, uint32_t pd, ibv_mw_type type) {
  VERBSD_ASSERT(IsFree(key));
  windows_[Index(key)] = {.key = key, .pd = pd, .type = type};
}

void KeyTable::RemoveWindow(MemoryKey key) {
  Unbind(windows_.at(Index(key)));
  windows_.erase(Index(key));
}

Failure<const char*> KeyTable::Bind(Accessor who, const WindowBinding& binding) {
  const auto found = windows_.find(Index(binding.window_key));
  if (found == windows_.end()) return "there is no such memory window";
  Window& window = found->second;
  if (window.pd != who.pd) return "the window and the QP are in different PDs";

  const bool zero_based = (binding.access & IBV_ACCESS_ZERO_BASED) != 0;
  if (window.type == IBV_MW_TYPE_1) {
    if (zero_based) return "a type 1 window cannot be zero-based";
  } else {
    if (window.region_key) return "a type 2 window must be invalidated before it is bound again";
    if (binding.length == 0) return "a type 2 window cannot be empty";
  }
  if (binding.length != 0) {
    if (const auto failure = CheckTarget(who.pd, binding)) return failure;
  }

  Unbind(window);
  window.key = MemoryKey{Index(window.key) << 8 | (ToInteger(binding.new_key) & 0xffU)};
  if (binding.length == 0) return {};
  ++regions_.at(Index(binding.region_key)).windows;
  window.region_key = binding.region_key;
  window.qp = who.qp;
  std::shared_ptr<Binder>& binder = binders_[who.qp];
  if (!binder) binder = std::make_shared<Binder>();
  window.binder = binder;
  window.access = binding.access;
  window.iova = zero_based ? 0 : binding.address;
  window.region_iova = binding.address;
  window.length = binding.length;
  return {};
}

Failure<const char*> KeyTable::CheckTarget(uint32_t pd, const WindowBinding& binding) const {
  const auto allows = [&](unsigned access) {
    return Local(pd, binding.region_key, binding.address, binding.length, access).has_value();
  };
  if (!allows(0)) return "the window does not lie within a region of this PD";
  if (!allows(IBV_ACCESS_MW_BIND)) return "the region lacks IBV_ACCESS_MW_BIND";
  const bool writable = binding.access & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC);
  if (writable && !allows(IBV_ACCESS_LOCAL_WRITE)) {
    return "a writable window needs a region with IBV_ACCESS_LOCAL_WRITE";
  }
  return {};
}

Failure<const char*> KeyTable::Invalidate(Accessor who, MemoryKey key) {
  const auto found = windows_.find(Index(key));
  if (found == windows_.end() || found->second.key != key || found->second.pd != who.pd) {
    return "the key to invalidate names no memory window of this PD";
  }
  Window& window = found->second;
  if (window.type != IBV_MW_TYPE_2) return "only a type 2 window can be invalidated";
  if (window.region_key && window.qp != who.qp && !window.binder.expired()) {
    return "the window is bound to another QP";
  }
  Unbind(window);
  return {};
}

void KeyTable::ForgetQp(wire::QpNumber qp) { binders_.erase(qp); }

void KeyTable::Unbind(Window& window) {
  VERBSD_ASSERT(!window.region_key || regions_.at(Index(*window.region_key)).windows > 0);
  if (window.region_key) --regions_.at(Index(*window.region_key)).windows;
  window.region_key.reset();
}

const Region* KeyTable::FindRegion(MemoryKey key) const {
  if (last_found_ == nullptr || last_found_->key != key) {
    const auto found = regions_.find(Index(key));
    if (found == regions_.end() || found->second.key != key) return nullptr;
    last_found_ = &found->second;
  }
  return &last_found_->region;
}

std::optional<Location> KeyTable::Local(uint32_t pd, MemoryKey lkey, uint64_t iova, uint64_t length,
                                        unsigned access) const {
  const Region* region = FindRegion(lkey);
  if (region == nullptr || region->pd != pd || !Grants(region->access, access) ||
      !Contains(region->iova, region->length, iova, length)) {
    return std::nullopt;
  }
  return region->start + (iova - region->iova);
}

std::optional<Location> KeyTable::Remote(Accessor who, MemoryKey rkey, uint64_t iova,
                                         uint64_t length, unsigned access) const {
  if (FindRegion(rkey) != nullptr) return Local(who.pd, rkey, iova, length, access);
  const auto found = windows_.find(Index(rkey));
  if (found == windows_.end()) return std::nullopt;
  const Window& window = found->second;
  if (window.key != rkey || !window.region_key || !Grants(window.access, access) ||
      !window.Serves(who.qp) || !Contains(window.iova, window.length, iova, length)) {
    return std::nullopt;
  }
  return Local(who.pd, *window.region_key, window.region_iova + (iova - window.iova), length, 0);
}

KeyFault KeyTable::DiagnoseRemote(Accessor who, MemoryKey rkey, uint64_t iova, uint64_t length,
                                  unsigned access) const {
  const auto classify = [&](bool owned, unsigned granted) {
    if (!owned) return KeyFault::kOtherOwner;
    if (!Grants(granted, access)) return KeyFault::kAccess;
    return iova + (length - 1) < iova ? KeyFault::kWrap : KeyFault::kBounds;
  };
  if (const auto found = windows_.find(Index(rkey)); found != windows_.end()) {
    const Window& window = found->second;
    if (window.key != rkey || !window.region_key) return KeyFault::kUnknown;
    return classify(window.pd == who.pd && window.Serves(who.qp), window.access);
  }
  const auto found = regions_.find(Index(rkey));
  if (found == regions_.end() || found->second.key != rkey) return KeyFault::kUnknown;
  return classify(found->second.region.pd == who.pd, found->second.region.access);
}

}  // namespace verbsd::verbs
