#include "datapath/queues/arena.h"

#include <algorithm>
#include <bit>

#include "protocol/assert.h"

namespace verbsd::datapath {
namespace {

constexpr uint64_t kArenaSize = uint64_t{8} << 30;

// Sizes are rounded up to a power of two. That wastes only address space: untouched pages are free.
unsigned OrderOf(size_t size) {
  return static_cast<unsigned>(std::bit_width(std::max<size_t>(size, getpagesize()) - 1));
}

}  // namespace

Arena::Arena(ChargeHook charge)
    : charge_(std::move(charge)),
      file_(MakeSealedFile("verbsd-rings", kArenaSize, "creating rings")),
      mapping_(fd(), kArenaSize) {
  // The client gets this descriptor. With the offset at the end, a stray write() to it fails.
  CheckCall(lseek(fd(), 0, SEEK_END), "creating rings");
}

uint64_t Arena::Allocate(unsigned order) {
  std::vector<uint64_t>& free = free_by_order_[order];
  const uint64_t size = uint64_t{1} << order;
  if (free.empty() && size > kArenaSize - high_water_mark_) {
    throw std::system_error(ENOMEM, std::generic_category(), "a context's rings exceed 8 GiB");
  }
  charge_(static_cast<int64_t>(size));
  if (free.empty()) return std::exchange(high_water_mark_, high_water_mark_ + size);
  const uint64_t offset = free.back();
  free.pop_back();
  return offset;
}

Arena::Block::Block(Arena& arena, size_t size)
    : arena_(arena), size_(size), offset_(arena.Allocate(OrderOf(size))) {}

Arena::Block::~Block() {
  VERBSD_ASSERT(offset_ + size_ <= arena_.high_water_mark_ &&
                arena_.high_water_mark_ <= kArenaSize);
  fallocate(arena_.fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset_),
            off_t{1} << OrderOf(size_));
  arena_.free_by_order_[OrderOf(size_)].push_back(offset_);
  arena_.charge_(-(int64_t{1} << OrderOf(size_)));
}

}  // namespace verbsd::datapath
