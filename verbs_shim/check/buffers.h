#pragma once

#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>

#include <boost/intrusive/list.hpp>
#include <boost/intrusive/set.hpp>

#include "verbs_shim/abi/messages.h"
#include "verbs_shim/core/support.h"

namespace verbsd::shim {

// Guards all of the checker's state. An allocator may be waiting for it, so the holder must neither
// allocate nor free.
class CheckLock {
 public:
  CheckLock();
  CheckLock(CheckLock&&) = delete;
  ~CheckLock();

  // It is if a signal handler has interrupted the holder.
  static bool is_held_by_this_thread();
  static void ResetInChild();

 private:
  int saved_errno_ = errno;
};

// A forked child abandons its parent's containers, so these hooks do not mind being left linked.
using PlainLink = boost::intrusive::link_mode<boost::intrusive::normal_link>;
using CheckListHook = boost::intrusive::list_base_hook<PlainLink>;
using CheckSetHook = boost::intrusive::set_base_hook<PlainLink>;

class CheckedQueue;

// One SGE of a WR that the program has not seen complete. A WR with no SGE has one empty Use.
struct Use : CheckListHook, CheckSetHook {
  CheckedQueue* queue = nullptr;
  uint64_t wr_id = 0;
  abi::PageRange bytes;  // It is empty unless the buffer is being watched.
  uint32_t key = 0;
  bool ends_request = false;
  bool is_signalled = false;
  bool is_written = false;
  std::optional<uint64_t> digest;  // Only a buffer that the device reads has one.
};

// The Uses of one device context, and an index by address of those that are being watched. Every
// method needs the CheckLock.
class Buffers {
 public:
  // Each context's watched buffers count here, so that `free` need not lock to find none.
  static inline constinit std::atomic<size_t> watched_in_process = 0;

  Buffers() = default;
  Buffers(Buffers&&) = delete;
  ~Buffers();

  // Returns null if there is no memory.
  Use* New();
  void Delete(Use& use);
  void Watch(Use& use, abi::PageRange bytes);
  void Unwatch(Use& use);

  // Visits the watched Uses that overlap a range. `visit` may unwatch the one that it is given.
  void ForEach(abi::PageRange range, auto visit) {
    if (range.empty()) return;
    for (size_t order = 0; order < index_.size(); ++order) {
      Set& set = index_[order];
      auto next = set.lower_bound(range.begin - std::min(range.begin, uint64_t{1} << order));
      while (next != set.end() && next->bytes.begin < range.end) {
        Use& use = *next++;
        if (!use.bytes.Intersection(range).empty()) visit(use);
      }
    }
  }

  // Returns nothing if the bytes cannot be read.
  std::optional<uint64_t> Digest(abi::PageRange bytes);

 private:
  struct ByStart {
    using type = uint64_t;
    const uint64_t& operator()(const Use& use) const { return use.bytes.begin; }
  };
  struct Slab {
    Slab* previous;
    std::array<Use, 1024> uses;
  };

  using Set = boost::intrusive::multiset<Use, boost::intrusive::key_of_value<ByStart>>;

  Set& SetOf(const Use& use) { return index_[std::bit_width(use.bytes.size())]; }

  // Each power-of-two size class has a set, which bounds how early an overlapping Use can start.
  std::array<Set, 33> index_;
  boost::intrusive::list<Use> spare_;
  Slab* newest_slab_ = nullptr;
  std::array<uint64_t, 8192> words_;  // Digest copies the buffer through these.
};

}  // namespace verbsd::shim
