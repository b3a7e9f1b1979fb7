#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "datapath/os/posix.h"

namespace verbsd::datapath {

// The sparse memfd that holds one context's doorbells and rings.
class Arena {
 public:
  // An allocation of zeroed pages, which are returned to the system when it is destroyed.
  class Block {
   public:
    Block(Arena& arena, size_t size);
    Block(Block&&) = delete;
    ~Block();

    uint64_t offset() const { return offset_; }
    size_t size() const { return size_; }
    uint8_t* data() const { return arena_.mapping_.bytes().data() + offset_; }

   private:
    Arena& arena_;
    size_t size_;
    uint64_t offset_;
  };

  // This is called with each block's size, negated when it is freed. It may throw to refuse one.
  using ChargeHook = std::function<void(int64_t bytes)>;

  explicit Arena(ChargeHook charge = [](int64_t) {});

  int fd() const { return file_.get(); }

 private:
  uint64_t Allocate(unsigned order);

  ChargeHook charge_;
  UniqueFd file_;
  Mapping mapping_;
  uint64_t high_water_mark_ = 0;
  std::array<std::vector<uint64_t>, 64> free_by_order_;
};

}  // namespace verbsd::datapath
