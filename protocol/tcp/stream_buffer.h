#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "protocol/bytes.h"
#include "protocol/tcp/ring.h"
#include "protocol/tcp/segment.h"

namespace verbsd::tcp {

inline constexpr size_t kPageSize = 4096;
using Page = std::array<uint8_t, kPageSize>;

// The free pages of one thread's connections. They are reused last in, first out, for the cache.
class PagePool {
 public:
  std::unique_ptr<Page> Take();
  void Give(std::unique_ptr<Page> page);

  size_t spare() const { return spare_.size(); }

 private:
  static constexpr size_t kMaxSpare = 4096;

  std::vector<std::unique_ptr<Page>> spare_;
};

// Part of a byte stream, addressed by sequence number. It may have gaps, which take no pages.
class StreamBuffer {
 public:
  StreamBuffer(PagePool& pool, Seq begin) : pool_(&pool), base_(begin), end_(begin) {}

  // `at` must not precede what has been released.
  void Store(Seq at, Bytes bytes);
  // The whole range must have been stored.
  void Load(Seq at, MutableBytes out) const;
  void ReleaseBefore(Seq seq);

  void ShrinkToFit() { pages_.ShrinkToFit(); }
  void set_pool(PagePool& pool) { pool_ = &pool; }

 private:
  PagePool* pool_;
  Ring<std::unique_ptr<Page>> pages_;
  Seq base_;  // The sequence number at the start of the first page.
  Seq end_;   // The end of the highest range stored.
};

}  // namespace verbsd::tcp
