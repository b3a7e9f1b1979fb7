#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <vector>

#include "datapath/os/shared_file.h"

namespace verbsd::datapath {

// The sparse memfd that holds one context's doorbells and rings. It is mapped piece by piece as it
// fills, so that a context takes little more address space than its rings need.
class Arena {
  struct Place {
    uint64_t offset;
    uint8_t* data;
    bool is_zero = true;
  };

 public:
  // An allocation of zeroed pages, which are returned to the system when it is destroyed.
  class Block {
   public:
    Block(Arena& arena, size_t size);
    Block(Block&&) = delete;
    ~Block();

    uint64_t offset() const { return place_.offset; }
    size_t size() const { return size_; }
    uint8_t* data() const { return place_.data; }

   private:
    Arena& arena_;
    size_t size_;
    Place place_;
  };

  // This is called with each block's size, negated when it is freed. It may throw to refuse one.
  using ChargeHook = std::function<void(int64_t bytes)>;

  explicit Arena(ChargeHook charge = [](int64_t) {});

  int fd() const { return file_.fd(); }

 private:
  Place Allocate(unsigned order);
  // Makes sure that the file has this many unused bytes, and that they are mapped.
  void Reserve(uint64_t size);

  ChargeHook charge_;
  SharedFile file_;
  std::vector<Mapping> mappings_;
  MutableBytes unused_;  // The part of the newest mapping from the high-water mark on.
  uint64_t high_water_mark_ = 0;
  std::array<std::vector<Place>, 64> free_by_order_;
};

}  // namespace verbsd::datapath
