#pragma once

#include <atomic>
#include <cstdint>

#include "verbs_shim/abi/payload_ring.h"
#include "verbs_shim/core/connection.h"

namespace verbsd::shim {

// Moves short messages from a context's abi::PayloadRing to their buffers. The kernel makes the
// copy, so a buffer that has gone gives an error completion and no signal.
class Placer {
 public:
  Placer(Connection& connection, const PrivateFd& arena) : connection_(connection), arena_(arena) {}

  void Attach(abi::PayloadRing& ring) { ring_ = &ring; }

  // Places all waiting messages, except that those in the pages `lost` fail. This must come before
  // a completion is returned, and before the program gets a buffer back in any other way.
  void PlaceAll(abi::PageRange lost = {}) {
    if (ring_->producer.load(std::memory_order_acquire) !=
        placed_.load(std::memory_order_acquire)) {
      PlaceWaiting(lost);
    }
  }

 private:
  using Entry = abi::PayloadRing::Entry;

  void PlaceWaiting(abi::PageRange lost);
  uint32_t PlaceAdjacent(uint32_t first, uint32_t end, abi::PageRange lost);
  void Fail(const Entry& entry);
  const Entry& At(uint32_t index) const { return ring_->entries[index % ring_->entries.size()]; }

  Connection& connection_;
  const PrivateFd& arena_;
  abi::PayloadRing* ring_ = nullptr;
  SpinLock lock_;
  std::atomic<uint32_t> placed_ = 0;  // Neither side will write the entries before this again.
};

}  // namespace verbsd::shim
