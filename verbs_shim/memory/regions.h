#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>

#include <boost/intrusive/set.hpp>

#include "verbs_shim/core/connection.h"
#include "verbs_shim/memory/placer.h"

// An index, by address, of the memory regions (MRs) of all the process's devices.
namespace verbsd::shim {

struct Heap;

using RegionHook =
    boost::intrusive::set_base_hook<boost::intrusive::link_mode<boost::intrusive::normal_link>>;

struct Region : NoThrowNew, RegionHook {
  Region(Connection& to_daemon, Placer& its_placer, uint64_t start, uint64_t length,
         uint32_t its_access);
  // The daemon must already have released the MR.
  ~Region();

  // Call this once the daemon has accepted the MR.
  void AddToIndex(uint32_t new_handle);
  // Tells the daemon of a change to some of the MR's pages.
  void NotifyDaemon(abi::Call call, abi::PageRange changed = {}) const;

  Connection& connection;
  Placer& placer;
  const abi::PageRange pages;        // The pages that the MR overlaps.
  const abi::PageRange whole_pages;  // The pages that lie wholly within it.
  const uint32_t access;             // ibv_access_flags
  const bool on_demand = (access & IBV_ACCESS_ON_DEMAND) != 0;
  bool indexed = false;
  uint32_t handle = 0;

  // For revocation.cc: a range that covers the pages that are not revoked, its value before the
  // last Revocation, and the serial number of that Revocation.
  abi::PageRange remaining = pages;
  abi::PageRange remaining_before;
  uint64_t last_revocation = 0;

  // For heap.cc: the heap that the MR is in, if any.
  Heap* heap = nullptr;

  // For shared_pages.cc: the memfd that backs `whole_pages`, if they are shared with the daemon.
  PrivateFd file;
  ino_t file_inode = 0;
  bool dont_fork = false;
};

extern constinit std::atomic<size_t> region_count;

// In a process that has no MR, this test is all the work that a memory wrapper adds.
inline bool HasRegions() { return region_count.load(std::memory_order_relaxed) != 0; }

// Holds the lock over the index and its MRs, and preserves errno. An allocator may be waiting for
// the lock, so the holder must neither allocate nor free.
class LockedRegions {
 public:
  LockedRegions();
  ~LockedRegions();

  void Insert(Region& region);
  void Erase(Region& region);

  // Visits the MRs that overlap a range.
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

  // A forked child does not inherit its parent's MRs.
  static void ResetInChild();

 private:
  struct ByStart {
    using type = uint64_t;
    const uint64_t& operator()(const Region& region) const { return region.pages.begin; }
  };
  using Set = boost::intrusive::multiset<Region, boost::intrusive::key_of_value<ByStart>>;
  // Each power-of-two size class has a set, which bounds how early an overlapping MR can start.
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
