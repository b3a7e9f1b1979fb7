#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <optional>

#include <boost/container/static_vector.hpp>

#include "datapath/os/posix.h"
#include "protocol/counters.h"
#include "protocol/verbs/address_space.h"

namespace verbsd::datapath {

// Where data waits on its way to or from a memory descriptor. Only one QP uses memory at a time,
// so a worker's clients all share one.
struct Staging {
  static constexpr size_t kSize = size_t{128} << 10;
  static constexpr size_t kMaxWrites = 128;

  struct Write {
    uint32_t end;
    uint32_t tag;
    bool ends_message;
  };

  uint64_t address = 0;
  const verbs::PageFilter* filter = nullptr;
  boost::container::static_vector<Write, kMaxWrites> writes;  // Adjacent, from `address` on.
  std::array<uint8_t, kSize> outgoing;
  std::array<uint8_t, kSize> incoming;

  // Short requests often lie side by side, so the second in a page reads all of it.
  struct ReadAhead {
    static constexpr size_t kPage = 4096;

    const verbs::AddressSpace* owner = nullptr;
    uint64_t page = 0;
    bool loaded = false;
    std::array<uint8_t, kPage> bytes;
  } ahead;

  uint32_t size() const { return writes.empty() ? 0 : writes.back().end; }
};

// Programs spin on the end of a message. The two ranges may overlap.
void CopyFinalWordLast(uint8_t* to, Bytes data);

// An application's memory, reached through its /proc/self/mem, or directly where a region has
// shared pages.
class ClientMemory final : public verbs::AddressSpace {
 public:
  ClientMemory(UniqueFd descriptor, Staging& staging, DeviceCounters& counters)
      : descriptor_(std::move(descriptor)), staging_(staging), counters_(counters) {}

  Bytes Read(const verbs::Location& from, size_t size) override;
  Bytes ReadPosted(const verbs::Location& from, size_t size) override;
  // Must start each QP's turn, and follow each sight of new requests.
  void ForgetReadAhead() { staging_.ahead.owner = nullptr; }
  void Write(const verbs::Location& to, Bytes data, uint32_t tag, bool ends_message) override;
  verbs::FlushResult Flush() override;
  std::optional<uint64_t> Update(const verbs::Location& word,
                                 const verbs::AtomicOperation& operation) override;

 private:
  void Stage(const verbs::Location& to, Bytes data, uint32_t tag, bool ends_message);
  void Drain();

  UniqueFd descriptor_;
  Staging& staging_;
  DeviceCounters& counters_;
  std::optional<uint32_t> failed_tag_;
};

}  // namespace verbsd::datapath
