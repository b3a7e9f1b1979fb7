#include "verbs_shim/memory/regions.h"

#include <new>

#include "verbs_shim/memory/heap.h"
#include "verbs_shim/memory/shared_pages.h"

namespace verbsd::shim {

constinit std::atomic<size_t> region_count = 0;
constinit LockedRegions::Index* LockedRegions::process_index_ = nullptr;

namespace {

constinit Mutex mutex;
// A child of vfork or clone runs no fork handler, and must not change its parent's MRs.
constinit std::atomic<pid_t> owner = 0;

}  // namespace

Region::Region(Connection& to_daemon, Placer& its_placer, uint64_t start, uint64_t length,
               uint32_t its_access)
    : connection(to_daemon),
      placer(its_placer),
      pages(abi::PagesTouchedBy(start, length)),
      whole_pages(abi::WholePages(start, length)),
      access(its_access) {}

Region::~Region() {
  if (connection.inherited()) return;
  LockedRegions regions;
  if (indexed) regions.Erase(*this);
  UnwatchHeap(regions, *this);
  ReleaseSharedPages(regions, *this);
}

void Region::AddToIndex(uint32_t new_handle) {
  Heap* containing_heap = on_demand ? nullptr : FindHeap(pages);
  LockedRegions regions;
  if (containing_heap != nullptr) WatchHeap(regions, *this, *containing_heap);
  handle = new_handle;
  indexed = true;
  regions.Insert(*this);
}

// Failure is ignored: it means that the connection is lost, and the daemon then drops all its MRs.
void Region::NotifyDaemon(abi::Call call, abi::PageRange changed) const {
  ReplyMessage reply;
  connection.Call({.call = call, .argument = handle}, BytesOf(changed), reply);
}

LockedRegions::LockedRegions() {
  if (const pid_t known = owner; known != 0 && known != getpid()) return;
  mutex.lock();
  locked_ = true;
  index_ = process_index_;
}

LockedRegions::~LockedRegions() {
  if (locked_) mutex.unlock();
  errno = saved_errno_;
}

void LockedRegions::Insert(Region& region) {
  if (!locked_) return;
  // The index is never destroyed, since memory is freed until the process's last moment.
  alignas(Index) static constinit std::array<std::byte, sizeof(Index)> storage{};
  if (process_index_ == nullptr) process_index_ = new (storage.data()) Index;
  index_ = process_index_;
  owner = getpid();
  SetOf(region).insert(region);
  ++region_count;
}

void LockedRegions::Erase(Region& region) {
  if (!locked_) return;
  SetOf(region).erase(Set::s_iterator_to(region));
  --region_count;
}

void LockedRegions::ResetInChild() {
  mutex = {};
  owner = 0;
  process_index_ = nullptr;
  region_count = 0;
}

}  // namespace verbsd::shim
