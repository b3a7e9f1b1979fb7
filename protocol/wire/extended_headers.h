#pragma once

#include <cstdint>

#include "protocol/time.h"
#include "protocol/wire/identifiers.h"

// The extended transport headers that follow the BTH (IBTA 9.3).
namespace verbsd::wire {

// The datagram extended transport header.
struct Deth {
  Be32 qkey;
  uint8_t reserved = 0;
  BeQpNumber source_qp;
};
static_assert(sizeof(Deth) == 8);

// The XRC extended transport header, which every packet of an XRC request has (annex A14).
struct Xrceth {
  uint8_t reserved = 0;
  Be24 srq;
};
static_assert(sizeof(Xrceth) == 4);

// The flush extended transport header (annex A19).
struct Feth {
  static constexpr uint8_t kGlobalVisibility = 1;
  static constexpr uint8_t kPersistence = 2;
  static constexpr uint8_t kWholeRegion = 1;

  Be24 reserved;
  uint8_t level_and_type = 0;

  uint8_t placement_type() const { return level_and_type & 0xf; }
  uint8_t selectivity_level() const { return (level_and_type >> 4) & 3; }
};
static_assert(sizeof(Feth) == 4);

// The RDMA extended transport header.
struct Reth {
  Be64 virtual_address;
  BeMemoryKey rkey;
  Be32 dma_length;
};
static_assert(sizeof(Reth) == 16);

struct AtomicEth {
  Be64 virtual_address;
  BeMemoryKey rkey;
  Be64 swap_or_add;
  Be64 compare;
};
static_assert(sizeof(AtomicEth) == 28);

// These bytes follow the BTH of a congestion notification packet (IBTA annex A17.9.3).
inline constexpr size_t kCnpReservedBytes = 16;

enum class NakCode : uint8_t {
  kSequenceError = 0,
  kInvalidRequest = 1,
  kRemoteAccessError = 2,
  kRemoteOperationalError = 3,
};

// The ACK extended transport header.
struct Aeth {
  enum class Kind : uint8_t { kAck = 0, kRnrNak = 1, kReserved = 2, kNak = 3 };

  // An ACK that gives no credit count, which turns end-to-end flow control off.
  static constexpr uint8_t kAck = 0x1f;
  static constexpr uint8_t RnrNak(uint8_t timer) { return 0x20 | timer; }
  static constexpr uint8_t Nak(NakCode code) { return 0x60 | static_cast<uint8_t>(code); }

  uint8_t syndrome = kAck;
  Be24 msn;

  Kind kind() const { return static_cast<Kind>((syndrome >> 5) & 3); }
  NakCode nak_code() const { return static_cast<NakCode>(syndrome & 0x1f); }

  // From code 2 (20 us) on, the wait doubles every second code. Code 0 stands for 32 (table 45).
  Duration rnr_wait() const {
    const unsigned code = (syndrome & 0x1f) == 0 ? 32 : syndrome & 0x1f;
    if (code == 1) return std::chrono::microseconds(10);
    return std::chrono::microseconds((code % 2 == 0 ? 10 : 15) << (code / 2));
  }
};
static_assert(sizeof(Aeth) == 4);

}  // namespace verbsd::wire
