#include "verbs_shim/memory/heap.h"

#include <gnu/libc-version.h>
#include <sys/auxv.h>

#include <mutex>

#include "verbs_shim/abi/scan.h"
#include "verbs_shim/memory/revocation.h"
#include "verbs_shim/memory/shared_pages.h"

// The program's break, as libc last set it.
extern "C" void* __curbrk;

namespace verbsd::shim {

// A malloc heap that has held an MR. The main arena's heap ends at the break. A thread's arena has
// a chain of heaps, each in an aligned mapping, and shrinks or unmaps the last of them.
struct Heap : NoThrowNew {
  uint64_t base = 0;  // This and `arena` are zero for the main arena's heap.
  uint64_t arena = 0;
  Heap* next = nullptr;                   // The next heap of the same arena.
  std::atomic<uint64_t> watched_end = 0;  // None of its MRs has a page beyond this.
  unsigned regions = 0;
};

namespace {

// These follow malloc_chunk and heap_info, in glibc's malloc/malloc.c and arena.c.
struct ChunkHeader {
  static constexpr size_t kIsMmapped = 2, kInThreadArena = 4, kFlags = 7;

  size_t offset_in_mapping;
  size_t size_and_flags;
};
struct HeapHeader {
  uint64_t arena;  // An arena follows the header of its first heap, which is never unmapped.
  uint64_t previous;
  size_t size;
};
constexpr uint64_t kHeapAlignment = uint64_t{64} << 20;
constexpr uint64_t kLongestHeapHeader = 128;

// How much of the layout above holds in this process.
enum class Layout : uint8_t { kUnknown, kNone, kChunks, kChunksAndHeaps };
constinit std::atomic<Layout> layout = Layout::kUnknown;

constinit Heap main_heap;
// Each arena's newest Heap, indexed by the arena's address / kHeapAlignment. None is ever removed.
constinit Table<Heap, (uint64_t{1} << 48) / kHeapAlignment> thread_heaps;
constinit Mutex thread_heaps_mutex;

Layout FindLayout() {
  Dl_info allocator{}, libc{};
  dladdr(reinterpret_cast<void*>(VERBSD_NEXT(free)), &allocator);
  dladdr(gnu_get_libc_version(), &libc);
  if (allocator.dli_fbase != libc.dli_fbase) return Layout::kNone;
  // From 2 on, this tunable puts the heaps in huge pages, with another alignment.
  const char* tunables = abi::Setting("GLIBC_TUNABLES");
  const char* huge = tunables != nullptr ? std::strstr(tunables, "glibc.malloc.hugetlb=") : nullptr;
  long value = 0;
  const bool is_set = huge != nullptr && abi::Scan(huge, "%*[^=]=%li", &value) == 1;
  return is_set && value >= 2 ? Layout::kChunks : Layout::kChunksAndHeaps;
}

uint64_t HeapBaseOf(uint64_t address) { return address / kHeapAlignment * kHeapAlignment; }

// The header is volatile because other threads change it.
const volatile HeapHeader& HeaderAt(uint64_t base) { return *reinterpret_cast<HeapHeader*>(base); }

uint64_t Break() {
  return reinterpret_cast<uint64_t>(__atomic_load_n(&__curbrk, __ATOMIC_RELAXED));
}

// This is safe even if the heap has been unmapped, at the cost of a system call.
uint64_t EndOf(const Heap& heap) {
  if (&heap == &main_heap) return abi::PagesTouchedBy(0, Break()).end;
  HeapHeader header{};
  const int error = ReadOwnMemory(heap.base, &header, sizeof header);
  if (error != 0 && error != EIO) return UINT64_MAX;
  return heap.base + (header.arena == heap.arena ? header.size : 0);
}

void RevokeBeyondEnd(const LockedRegions& regions, Heap& heap) {
  const abi::PageRange gone{EndOf(heap), heap.watched_end};
  if (gone.empty()) return;
  regions.ForEach(gone, [&](Region& region) {
    // A thread's heap shrinks by MADV_DONTNEED, which leaves shared pages where they are.
    if (region.heap == &heap && Revoke(regions, region, gone, /*gone=*/true))
      UnsharePages(regions, region);
  });
  heap.watched_end = gone.begin;
}

}  // namespace

HeapBlock::HeapBlock(const void* block) {
  const Layout known = layout.load(std::memory_order_relaxed);
  if (block == nullptr || known < Layout::kChunks) return;
  const ChunkHeader& chunk = static_cast<const ChunkHeader*>(block)[-1];
  const auto start = reinterpret_cast<uint64_t>(&chunk);
  const size_t word = chunk.size_and_flags;
  if (word & ChunkHeader::kIsMmapped) {
    own_mapping_ = {start - chunk.offset_in_mapping,
                    abi::PagesTouchedBy(start, word & ~ChunkHeader::kFlags).end};
  } else if ((word & ChunkHeader::kInThreadArena) && known == Layout::kChunksAndHeaps) {
    arena_ = HeaderAt(HeapBaseOf(start)).arena;
  }
}

void HeapBlock::CheckHeaps() const {
  if (arena_ == 0) return CheckMainHeap();
  for (Heap* heap = thread_heaps.Get(arena_ / kHeapAlignment); heap != nullptr; heap = heap->next) {
    const uint64_t watched_end = heap->watched_end.load(std::memory_order_relaxed);
    if (watched_end == 0) continue;
    const bool is_first = heap->base == HeapBaseOf(arena_);
    if ((is_first ? heap->base + HeaderAt(heap->base).size : EndOf(*heap)) < watched_end) {
      RevokeBeyondEnd(LockedRegions(), *heap);
    }
  }
}

void CheckMainHeap() {
  const uint64_t watched_end = main_heap.watched_end.load(std::memory_order_relaxed);
  if (Break() < watched_end && EndOf(main_heap) < watched_end) {
    RevokeBeyondEnd(LockedRegions(), main_heap);
  }
}

// If the stack has no limit, the kernel puts mappings below the program, and so below the break.
bool IsInMainHeap(uint64_t address) {
  const uint64_t program = getauxval(AT_PHDR), end = Break();
  return address < end && (address > program || program > end);
}

// Other memory can look like a heap. That is harmless, since no freed block then leads to its Heap.
Heap* FindHeap(abi::PageRange pages) {
  if (layout == Layout::kUnknown) layout = FindLayout();
  if (IsInMainHeap(pages.begin)) return &main_heap;
  const uint64_t base = HeapBaseOf(pages.begin);
  HeapHeader header{};
  if (layout != Layout::kChunksAndHeaps || ReadOwnMemory(base, &header, sizeof header) != 0 ||
      header.arena < kHeapAlignment || header.arena % kHeapAlignment > kLongestHeapHeader ||
      header.size > kHeapAlignment || pages.begin >= base + header.size) {
    return nullptr;
  }
  const std::lock_guard lock(thread_heaps_mutex);
  Heap* const newest = thread_heaps.Get(header.arena / kHeapAlignment);
  for (Heap* heap = newest; heap != nullptr; heap = heap->next) {
    if (heap->base == base && heap->arena == header.arena) return heap;
  }
  auto* heap = new Heap{.base = base, .arena = header.arena, .next = newest};
  if (heap != nullptr && thread_heaps.Set(header.arena / kHeapAlignment, heap) == 0) return heap;
  delete heap;
  return nullptr;
}

void WatchHeap(const LockedRegions& /*regions*/, Region& region, Heap& heap) {
  region.heap = &heap;
  ++heap.regions;
  heap.watched_end = std::max(heap.watched_end.load(), region.pages.end);
}

void UnwatchHeap(const LockedRegions& /*regions*/, Region& region) {
  if (region.heap != nullptr && --region.heap->regions == 0) region.heap->watched_end = 0;
}

void ResetHeapsInChild() { thread_heaps_mutex = {}; }

}  // namespace verbsd::shim
