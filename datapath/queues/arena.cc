#include "datapath/queues/arena.h"

#include <algorithm>
#include <bit>

#include <absl/cleanup/cleanup.h>

#include "protocol/assert.h"
#include "protocol/failure.h"

namespace verbsd::datapath {
namespace {

constexpr uint64_t kMaxArenaSize = uint64_t{8} << 30;
constexpr uint64_t kSmallestMapping = 2 << 20;

// Sizes are rounded up to a power of two. That wastes only address space: untouched pages are free.
unsigned OrderOf(size_t size) {
  return static_cast<unsigned>(std::bit_width(std::max<size_t>(size, getpagesize()) - 1));
}

}  // namespace

// The limit on a file's size applies even to a sparse memfd.
Arena::Arena(ChargeHook charge)
    : charge_(std::move(charge)),
      file_("verbsd-rings", std::min(kMaxArenaSize, ResourceLimit(RLIMIT_FSIZE)),
            "creating rings") {
  // The client gets this descriptor. With the offset at the end, a stray write() to it fails.
  CheckCall(lseek(fd(), 0, SEEK_END), "creating rings");
}

// Each mapping is as large as all blocks before it, since Linux gives a process only 65,530.
void Arena::Reserve(uint64_t size) {
  if (size > file_.size() - high_water_mark_) {
    if (file_.size() == kMaxArenaSize) Refuse(ENOMEM, "a context's rings exceed 8 GiB");
    Refuse(ENOMEM, "a context's rings exceed the daemon's limit on file size (ulimit -f) of ",
           file_.size(), " bytes");
  }
  if (size <= unused_.size()) return;
  const uint64_t length = std::max({size, high_water_mark_, kSmallestMapping});
  mappings_.push_back(MapForClient(fd(), length, static_cast<off_t>(high_water_mark_)));
  unused_ = mappings_.back().bytes();
}

Arena::Place Arena::Allocate(unsigned order) {
  std::vector<Place>& free = free_by_order_[order];
  const uint64_t size = uint64_t{1} << order;
  charge_(static_cast<int64_t>(size));
  if (!free.empty()) {
    const Place place = free.back();
    free.pop_back();
    return place;
  }
  absl::Cleanup refund = [&] { charge_(-static_cast<int64_t>(size)); };
  Reserve(size);
  std::move(refund).Cancel();
  return {std::exchange(high_water_mark_, high_water_mark_ + size),
          std::exchange(unused_, unused_.subspan(size)).data()};
}

Arena::Block::Block(Arena& arena, size_t size)
    : arena_(arena), size_(size), place_(arena.Allocate(OrderOf(size))) {
  if (!place_.is_zero) std::fill_n(data(), size, 0);
}

Arena::Block::~Block() {
  VERBSD_ASSERT(offset() + size_ <= arena_.high_water_mark_ &&
                arena_.high_water_mark_ <= arena_.file_.size());
  place_.is_zero = arena_.file_.FreePages(offset(), uint64_t{1} << OrderOf(size_));
  arena_.free_by_order_[OrderOf(size_)].push_back(place_);
  arena_.charge_(-(int64_t{1} << OrderOf(size_)));
}

}  // namespace verbsd::datapath
