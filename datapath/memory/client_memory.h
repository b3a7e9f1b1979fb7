#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "datapath/memory/memory_gate.h"
#include "datapath/memory/payload_queue.h"
#include "datapath/memory/staging.h"
#include "protocol/counters.h"
#include "protocol/verbs/address_space.h"

namespace verbsd::datapath {

// Programs poll the end of a message, so its last word is stored last. The ranges may overlap.
void CopyFinalWordLast(uint8_t* to, Bytes data);

enum class StallEnd : uint8_t {
  kDone,
  kLostWrites,    // A write has failed after Flush had reported success.
  kAtomicPutOff,  // Nothing was under way. An atomic found its word in use, and it may still be.
};

// An application's memory. It is accessed by system calls, which consecutive writes share, or
// directly where a memory region has pages that are shared with the daemon.
class ClientMemory final : public verbs::AddressSpace, private MemoryGate::Owner {
 public:
  // It is called when a stall has ended, and the writes that were made meanwhile are in memory.
  using StallEndHandler = std::function<void(StallEnd)>;

  ClientMemory(UniqueFd descriptor, uid_t user, abi::PayloadRing& payloads, Staging& staging,
               EventLoop& loop, DeviceCounters& counters, StallEndHandler on_stall_end)
      : gate_(std::move(descriptor), *this, staging, loop, counters),
        payloads_(payloads, gate_, loop),
        user_(user),
        staging_(staging),
        counters_(counters),
        on_stall_end_(std::move(on_stall_end)) {}

  PayloadQueue& payloads() { return payloads_; }
  MemoryGate& gate() { return gate_; }

  Bytes Read(const verbs::Location& from, size_t size) override;
  Bytes ReadPosted(const verbs::Location& from, size_t size) override;
  // This must be called whenever new work requests are seen, and when a QP stops sending.
  void ForgetReadAhead() {
    if (staging_.ahead.owner == this) staging_.ahead.owner = nullptr;
  }
  void Write(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options) override;
  // Does the work of Flush, and leaves the result for it. The caller can thus see a stall first.
  void WriteStaged() {
    if (!staging_.writes.empty()) WriteAllStaged();
  }
  verbs::FlushResult Flush() override;
  std::optional<uint64_t> Update(const verbs::Location& word,
                                 const verbs::AtomicOperation& operation) override;
  // Returns whether a write with `ends_message` has been made since the last call.
  bool TakeMessageWritten() { return std::exchange(message_written_, false); }

 private:
  struct DeferredWrite {
    verbs::Location to;
    std::vector<uint8_t> data;
    verbs::WriteOptions options;
  };

  ProcessMemory::Range RangeOf(uint64_t address, size_t size, const verbs::PageFilter* filter,
                               bool write);
  Bytes ReadNow(const verbs::Location& from, size_t size, bool to_update = false);
  std::optional<uint64_t> LoadWord(const verbs::Location& word);
  void Defer(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options);
  void WriteInParts(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options);
  void WriteShared(uint8_t* to, const Pieces& data, bool ends_message);
  void Stage(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options);
  void WriteAllStaged();
  void WriteNow(Bytes data, std::span<const Staging::Write> writes);
  void CheckWritten(std::span<const Staging::Write> writes, size_t written);
  void OnStall() override { SetStalled(true); }
  void OnStallEnd(size_t moved) override;

  MemoryGate gate_;
  PayloadQueue payloads_;
  uid_t user_;
  Staging& staging_;
  DeviceCounters& counters_;
  std::optional<uint32_t> failed_tag_;
  bool read_ahead_paid_ = false;  // The last short read was in the page of the one before it.
  bool message_written_ = false;

  StallEndHandler on_stall_end_;
  std::vector<Staging::Write> stalled_writes_;  // Those of the access that has stalled.
  std::vector<DeferredWrite> deferred_;         // Those that the rest of its burst has made.
  bool flushed_early_ = false;                  // Flush has reported success for some of either.
  bool atomic_put_off_ = false;
};

}  // namespace verbsd::datapath
