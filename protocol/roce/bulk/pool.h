#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "protocol/wire/packet.h"

namespace verbsd::roce::bulk {

// The buffers in which one worker's legs on a port keep out-of-order packets. It must outlive them.
class Pool {
 public:
  static constexpr uint32_t kBuffers = 16384;

  struct Buffer {
    wire::Packet packet;
    std::vector<uint8_t> bytes;
    Pool* pool = nullptr;
    uint32_t* account = nullptr;
  };
  struct ReturnToPool {
    void operator()(Buffer* buffer) const;
  };
  using BufferPtr = std::unique_ptr<Buffer, ReturnToPool>;

  explicit Pool(uint32_t buffers = kBuffers) : capacity_(buffers) {}
  Pool(Pool&&) = delete;

  // `account` counts the buffers that one host holds. Returns null once that is as many as are
  // free, so a host takes at most half of what the others leave. Buffers are allocated on demand.
  BufferPtr Take(uint32_t& account);
  uint32_t most_for_one_host() const { return capacity_ / 2; }
  uint32_t in_use() const { return in_use_; }

 private:
  // No more are kept unused, or the daemon would hold on to what the worst loss ever needed.
  static constexpr size_t kSpareBuffers = 64;

  uint32_t capacity_;
  uint32_t in_use_ = 0;
  std::vector<std::unique_ptr<Buffer>> free_;
};

}  // namespace verbsd::roce::bulk
