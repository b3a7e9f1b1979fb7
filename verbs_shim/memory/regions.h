#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include <boost/intrusive/set.hpp>

#include "verbs_shim/core/connection.h"

// The memory regions of all the process's devices, by address.
namespace verbsd::shim {

struct Heap;

using RegionHook =
    boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::normal_link>>;

struct Region : Allocated, RegionHook {
  Region(Connection& to_daemon, uint64_t start, uint64_t length, bool is_on_demand);
  Region(const Region&) = delete;
  Region& operator=(const Region&) = delete;
  // The daemon must have let go of it.
  ~Region();

  // Adds it to the index, once the daemon has accepted it.
  void Confirm(uint32_t new_handle);
  // Tells the daemon of a change to some of its pages.
  void Report(abi::Call call, abi::PageRange changed = {}) const;

  Connection& connection;
  const abi::PageRange pages;        // All that it touches.
  const abi::PageRange whole_pages;  // Those that it fills.
  const bool on_demand;
  bool confirmed = false;
  uint32_t handle = 0;

  // For revocation.cc: a range that covers the pages it has left, what that was before the last
  // Revocation, and which one that was.
  abi::PageRange remaining = pages;
  abi::PageRange remaining_before;
  uint64_t last_revocation = 0;

  // For heap.cc: the heap that it is in, if any.
  Heap* heap = nullptr;

  // For shared_pages.cc: the file that its whole pages are on, if they are.
  PrivateFd file;
  ino_t file_inode = 0;
  bool dont_fork = false;
};

extern constinit std::atomic<size_t> region_count;

// All that a wrapper asks in a process that has no region.
inline bool HasRegions() { return region_count.load(std::memory_order_relaxed) != 0; }

// Holds the lock over the index and its regions, and leaves errno as it was. An allocator may be
// waiting for it, so its holder must neither allocate nor free.
class LockedRegions {
 public:
  LockedRegions();
  LockedRegions(const LockedRegions&) = delete;
  LockedRegions& operator=(const LockedRegions&) = delete;
  ~LockedRegions();

  void Insert(Region& region);
  void Erase(Region& region);

  // Visits those that overlap a range.
  void ForEach(abi::PageRange range, auto visit) const {
    for (size_t order = 0; index_ != nullptr && order < index_->size(); ++order) {
      Set& set = (*index_)[order];
      if (set.empty()) continue;
      const uint64_t earliest = range.begin - std::min(range.begin, UINT64_MAX >> (63 - order));
      for (auto next = set.lower_bound(earliest); next != set.end(); ++next) {
        if (next->pages.begin >= range.end) break;
        if (!next->pages.Intersection(range).empty()) visit(*next);
      }
    }
  }

  // The parent's regions mean nothing in a forked child.
  static void ResetInChild();

 private:
  struct ByStart {
    using type = uint64_t;
    const uint64_t& operator()(const Region& region) const { return region.pages.begin; }
  };
  using Set = boost::intrusive::multiset<Region, boost::intrusive::key_of_value<ByStart>>;
  // A set for each power of two of size, which bounds how early a region that overlaps can start.
  using Index = std::array<Set, 64>;

  Set& SetOf(const Region& region) const {
    return (*index_)[std::bit_width(region.pages.size() | 1) - 1];
  }

  static constinit Index* process_index_;

  Uninterrupted uninterrupted_;
  int saved_errno_ = errno;
  Index* index_ = nullptr;  // Null if there is none yet, or it is another process's.
  bool locked_ = false;
};

}  // namespace verbsd::shim
