#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include <boost/container/static_vector.hpp>

#include "datapath/memory/payload_queue.h"
#include "datapath/memory/process_memory.h"
#include "protocol/counters.h"
#include "protocol/verbs/address_space.h"

namespace verbsd::datapath {

// The bounce buffers for reading and writing other processes. Only one QP of a worker uses memory
// at a time, so all the worker's clients share them.
struct Staging {
  static constexpr size_t kSize = size_t{128} << 10;
  static constexpr size_t kMaxWrites = ProcessMemory::kMaxRanges;

  struct Write {
    uint64_t address;
    const verbs::PageFilter* filter;
    uint32_t end;  // Its data follows that of the previous write, up to this offset.
    uint32_t tag;
    bool ends_message;
  };

  boost::container::static_vector<Write, kMaxWrites> writes;
  alignas(64) std::array<uint8_t, kSize> outgoing;
  alignas(64) std::array<uint8_t, kSize> incoming;

  // Short messages often lie side by side, so while they do, a read fetches its whole page.
  struct ReadAhead {
    static constexpr size_t kPage = 4096;

    const verbs::AddressSpace* owner = nullptr;
    uint64_t page = 0;
    bool loaded = false;
    std::array<uint8_t, kPage> bytes;
  } ahead;

  uint32_t size() const { return writes.empty() ? 0 : writes.back().end; }
};

// Programs poll the end of a message, so its last word is stored last. The ranges may overlap.
void CopyFinalWordLast(uint8_t* to, Bytes data);

// An application's memory. It is accessed by system calls, which consecutive writes share, or
// directly where a memory region has pages that are shared with the daemon.
class ClientMemory final : public verbs::AddressSpace {
 public:
  ClientMemory(UniqueFd descriptor, abi::PayloadRing& payloads, Staging& staging, EventLoop& loop,
               DeviceCounters& counters)
      : process_(std::move(descriptor), counters),
        payloads_(payloads, process_, loop),
        staging_(staging),
        counters_(counters) {}

  PayloadQueue& payloads() { return payloads_; }
  ProcessMemory& process() { return process_; }

  Bytes Read(const verbs::Location& from, size_t size) override;
  Bytes ReadPosted(const verbs::Location& from, size_t size) override;
  // This must be called whenever new work requests are seen, and when a QP stops sending.
  void ForgetReadAhead() {
    if (staging_.ahead.owner == this) staging_.ahead.owner = nullptr;
  }
  void Write(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options) override;
  verbs::FlushResult Flush() override;
  std::optional<uint64_t> Update(const verbs::Location& word,
                                 const verbs::AtomicOperation& operation) override;
  // Returns whether a write with `ends_message` has been made since the last call.
  bool TakeMessageWritten() { return std::exchange(message_written_, false); }

 private:
  Bytes ReadNow(const verbs::Location& from, size_t size);
  void WriteInParts(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options);
  void WriteShared(uint8_t* to, const Pieces& data, bool ends_message);
  void Stage(const verbs::Location& to, const Pieces& data, verbs::WriteOptions options);
  void WriteStaged();
  void WriteNow(Bytes data, std::span<const Staging::Write> writes);

  ProcessMemory process_;
  PayloadQueue payloads_;
  Staging& staging_;
  DeviceCounters& counters_;
  std::optional<uint32_t> failed_tag_;
  bool read_ahead_paid_ = false;  // The last short read was in the page of the one before it.
  bool message_written_ = false;
};

}  // namespace verbsd::datapath
