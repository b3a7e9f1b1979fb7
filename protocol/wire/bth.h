#pragma once

#include <cstdint>

#include "protocol/wire/identifiers.h"

namespace verbsd::wire {

inline constexpr uint16_t kDefaultPkey = 0xffff;
inline constexpr uint32_t kQpNumberMask = 0xffffff;
inline constexpr QpNumber kGeneralServicesQp{1};
inline constexpr QpNumber kMulticastQp{0xffffff};

// Base transport header (IBTA 9.2).
struct Bth {
  static constexpr uint8_t kSolicited = 0x80;
  static constexpr uint8_t kMigrated = 0x40;
  static constexpr uint8_t kPadShift = 4;
  static constexpr uint8_t kVersionMask = 0x0f;
  static constexpr uint8_t kBecn = 0x40;
  static constexpr uint8_t kAckRequest = 0x80;
  // The standard reserves these bits of `ack_flags`. On the bulk leg they count words of filler.
  static constexpr uint8_t kFillerMask = 0x7f;

  uint8_t opcode = 0;
  uint8_t flags = 0;
  Be16 pkey;
  uint8_t congestion = 0;
  BeQpNumber destination_qp;
  uint8_t ack_flags = 0;
  Be24 psn;

  unsigned pad_count() const { return (flags >> kPadShift) & 3U; }
};
static_assert(sizeof(Bth) == 12);

}  // namespace verbsd::wire
