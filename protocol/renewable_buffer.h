#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <utility>

#include "protocol/bytes.h"

namespace verbsd {

// A buffer that many QPs use in turn. A system call that stalls still has its address, so the call
// keeps the memory and the buffer gets more. It is not initialised, and costs nothing until used.
class RenewableBuffer {
 public:
  explicit RenewableBuffer(size_t size) : size_(size) { Renew(); }

  MutableBytes bytes() const { return {memory_.get(), size_}; }
  bool Contains(const uint8_t* byte) const {
    return !std::less()(byte, memory_.get()) && std::less()(byte, memory_.get() + size_);
  }

  // Returns the owner of the old memory.
  std::shared_ptr<void> Renew() {
    static constexpr std::align_val_t kCacheLine{64};
    return std::exchange(memory_, {static_cast<uint8_t*>(operator new(size_, kCacheLine)),
                                   [](uint8_t* memory) { operator delete(memory, kCacheLine); }});
  }

 private:
  size_t size_;
  std::shared_ptr<uint8_t> memory_;
};

}  // namespace verbsd
