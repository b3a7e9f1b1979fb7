#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/wire/big_endian.h"

// The frames that start an MPA connection (RFC 5044 7.1, RFC 6581 6 and 9).
namespace verbsd::wire {

using MpaKey = std::array<char, 16>;

struct MpaFrameHeader {
  static constexpr MpaKey kRequest{'M', 'P', 'A', ' ', 'I', 'D', ' ', 'R',
                                   'e', 'q', ' ', 'F', 'r', 'a', 'm', 'e'};
  static constexpr MpaKey kReply{'M', 'P', 'A', ' ', 'I', 'D', ' ', 'R',
                                 'e', 'p', ' ', 'F', 'r', 'a', 'm', 'e'};
  static constexpr uint8_t kMarkers = 0x80, kCrc = 0x40, kReject = 0x20, kEnhanced = 0x10;
  static constexpr size_t kMaxPrivateData = 512;

  MpaKey key{};
  uint8_t flags = 0;
  uint8_t revision = 0;
  Be16 private_data_length;
};
static_assert(sizeof(MpaFrameHeader) == 20);

// With kEnhanced, the private data starts with two 16-bit words, taken here as one.
struct EnhancedData {
  static constexpr uint32_t kPeerToPeer = 1U << 31;
  static constexpr uint32_t kRtrSend = 1U << 30, kRtrWrite = 1U << 15, kRtrRead = 1U << 14;
  static constexpr uint32_t kAnyRtr = kRtrSend | kRtrWrite | kRtrRead;
  // As an IRD or ORD, this leaves the negotiation to the applications (RFC 6581 9.1).
  static constexpr uint16_t kNotNegotiated = 0x3fff;

  static EnhancedData From(uint16_t ird, uint16_t ord, uint32_t flags) {
    return {uint32_t{ird} << 16 | ord | flags};
  }
  uint16_t ird() const { return word >> 16 & kNotNegotiated; }
  uint16_t ord() const { return word & kNotNegotiated; }
  bool has(uint32_t flag) const { return (word & flag) != 0; }
  // Without kPeerToPeer, the other flags mean nothing (RFC 6581 9.2).
  uint32_t flags() const { return has(kPeerToPeer) ? word & (kPeerToPeer | kAnyRtr) : 0; }

  Be32 word;
};

}  // namespace verbsd::wire
