#pragma once

#include <cstdint>

#include "datapath/memory/memory_gate.h"
#include "datapath/os/event_loop.h"
#include "verbs_shim/abi/payload_ring.h"

namespace verbsd::datapath {

// The worker's end of an abi::PayloadRing. A program that corrupts the ring can direct its own
// messages to any of its own addresses, and nothing else.
class PayloadQueue final : private Timer {
 public:
  PayloadQueue(abi::PayloadRing& ring, MemoryGate& gate, EventLoop& loop)
      : ring_(ring), gate_(gate), loop_(loop) {}

  // Returns false if the caller must place the payload itself.
  bool TryAdd(uint64_t address, Bytes payload);
  // Hands the added payloads to the shim. Their completion will be at this offset in the arena.
  void Publish(uint64_t completion) {
    if (published_ != added_) PublishAdded(completion);
  }
  // Call this when completions move. `moved` maps an offset in the arena to the new one.
  void MoveCompletions(auto moved) {
    for (uint32_t i = consumed_; i != published_; ++i) At(i).completion = moved(At(i).completion);
  }
  // Places what the shim has not placed yet. Returns false if an unpublished payload has failed.
  // It places nothing more once the client has stalled.
  bool PlaceAll() { return placed_ == added_ || gate_.is_shut() || PlaceWaiting(); }
  // Lets the shim go on, if it has been waiting for a PlaceAll that stalled.
  void OnStallEnd() { ring_.worker_is_placing.store(0); }
  // Call this after PlaceAll, and before writing the data to the program's memory.
  void Amend(uint64_t address, const Pieces& data) {
    if (address < contested_.end && contested_.begin < address + data.size()) {
      AmendPayloads(address, data);
    }
  }

 private:
  using Entry = abi::PayloadRing::Entry;

  uint32_t FindRoom(uint32_t size);
  void PublishAdded(uint64_t completion);
  bool PlaceWaiting();
  void AmendPayloads(uint64_t address, const Pieces& data);
  MutableBytes PayloadOf(const Entry& entry);
  void ReadConsumer();
  void OnExpiry(Time now) override;
  Entry& At(uint32_t index) { return ring_.entries[index % ring_.entries.size()]; }

  abi::PayloadRing& ring_;
  MemoryGate& gate_;
  EventLoop& loop_;
  // consumed_ <= placed_ <= published_ <= added_
  uint32_t consumed_ = 0;
  uint32_t placed_ = 0;
  uint32_t published_ = 0;
  uint32_t added_ = 0;
  uint32_t next_offset_ = 0;
  uint32_t added_at_last_expiry_ = 0;
  bool failed_ = false;  // An entry before `placed_` could not be placed, and awaits the shim.
  // This spans the buffers that the worker has filled, and that the shim may yet fill again.
  struct Span {
    uint64_t begin = UINT64_MAX;
    uint64_t end = 0;
  } contested_;
  Time suspended_until_{};
};

}  // namespace verbsd::datapath
