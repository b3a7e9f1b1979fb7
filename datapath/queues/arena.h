#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "datapath/os/posix.h"

namespace verbsd::datapath {

// The sparse memfd that holds one context's doorbells and rings. Its size is sealed, so the
// application cannot make the daemon fault by truncating it.
class Arena {
 public:
  // Zeroed pages, which go back to the system with the block.
  class Block {
   public:
    Block(Arena& arena, size_t size);
    Block(const Block&) = delete;
    Block& operator=(const Block&) = delete;
    ~Block();

    uint64_t offset() const { return offset_; }
    size_t size() const { return size_; }
    uint8_t* data() const { return arena_.mapping_.bytes().data() + offset_; }

   private:
    Arena& arena_;
    size_t size_;
    uint64_t offset_;
  };

  // Hears of the bytes that each block takes, and may throw to refuse, and of those that come back.
  using Meter = std::function<void(int64_t bytes)>;

  explicit Arena(Meter meter = [](int64_t) {});

  int fd() const { return file_.get(); }

 private:
  uint64_t Allocate(unsigned order);

  Meter meter_;
  UniqueFd file_;
  Mapping mapping_;
  uint64_t never_used_ = 0;
  std::array<std::vector<uint64_t>, 64> free_by_order_;
};

}  // namespace verbsd::datapath
