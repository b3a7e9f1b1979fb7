#pragma once

#include <cstdint>
#include <memory>

#include <boost/container/static_vector.hpp>

#include "datapath/memory/process_memory.h"
#include "datapath/os/carriers.h"
#include "protocol/renewable_buffer.h"
#include "protocol/verbs/address_space.h"

namespace verbsd::datapath {

// What a worker needs to read and write other processes. Only one of its QPs uses memory at a time,
// so all its clients share this.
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

  // Short messages often lie side by side, so while they do, a read fetches its whole page.
  struct ReadAhead {
    static constexpr size_t kPage = 4096;

    const verbs::AddressSpace* owner = nullptr;
    uint64_t page = 0;
    bool loaded = false;
    RenewableBuffer buffer{kPage};
  };

  uint32_t size() const { return writes.empty() ? 0 : writes.back().end; }

  // Returns null if the byte is in none of the buffers that a stalled access can keep.
  RenewableBuffer* BufferOf(const uint8_t* byte) {
    for (RenewableBuffer* buffer : {&outgoing, &incoming, &ahead.buffer, &spill, stream}) {
      if (buffer != nullptr && buffer->Contains(byte)) return buffer;
    }
    return nullptr;
  }

  Carriers& carriers;
  RenewableBuffer* stream = nullptr;  // iWARP's received bytes, which are written where they lie.
  std::shared_ptr<ProcessMemory::Access> access = std::make_shared<ProcessMemory::Access>();
  boost::container::static_vector<Write, kMaxWrites> writes;
  RenewableBuffer outgoing{kSize};
  RenewableBuffer incoming{kSize};
  RenewableBuffer spill{kSize};  // Data that lies in no such buffer is written from a copy here.
  ReadAhead ahead;
};

}  // namespace verbsd::datapath
