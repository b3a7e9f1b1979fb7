#pragma once

#include <cstdint>

// A BTH opcode is a service in its top three bits and an operation in the rest (IBTA 9.2.1).
namespace verbsd::wire {

// kBulk is among the opcodes that are left to manufacturers.
enum class Service : uint8_t { kRc = 0, kUc = 1, kUd = 3, kCnp = 4, kXrc = 5, kBulk = 6 };

enum class Opcode : uint8_t {
  kSendFirst = 0x00,
  kSendMiddle = 0x01,
  kSendLast = 0x02,
  kSendLastWithImmediate = 0x03,
  kSendOnly = 0x04,
  kSendOnlyWithImmediate = 0x05,
  kWriteFirst = 0x06,
  kWriteMiddle = 0x07,
  kWriteLast = 0x08,
  kWriteLastWithImmediate = 0x09,
  kWriteOnly = 0x0a,
  kWriteOnlyWithImmediate = 0x0b,
  kReadRequest = 0x0c,
  kReadResponseFirst = 0x0d,
  kReadResponseMiddle = 0x0e,
  kReadResponseLast = 0x0f,
  kReadResponseOnly = 0x10,
  kAcknowledge = 0x11,
  kAtomicAcknowledge = 0x12,
  kCompareSwap = 0x13,
  kFetchAdd = 0x14,
  kSendLastWithInvalidate = 0x16,
  kSendOnlyWithInvalidate = 0x17,
  kBulkStatus = 0x18,
  kBulkResync = 0x19,
  kBulkOffer = 0x1a,  // Never in a BTH: see ParsePacket.
  kFlush = 0x1c,
  kAtomicWrite = 0x1d,
};

// This is the only opcode of Service::kCnp.
inline constexpr Opcode kCnpOpcode{0x01};

// The properties of an opcode: its place in a message, its operation, and what follows the BTH.
enum Trait : uint16_t {
  kFirst = 1 << 0,
  kLast = 1 << 1,
  kOnly = kFirst | kLast,
  kSend = 1 << 2,
  kWrite = 1 << 3,
  kResponse = 1 << 4,
  kHasFeth = 1 << 5,
  kHasReth = 1 << 6,
  kHasAtomicEth = 1 << 7,
  kHasAeth = 1 << 8,
  kHasAtomicAckEth = 1 << 9,
  kHasImmediate = 1 << 10,
  kHasIeth = 1 << 11,
  kHasPayload = 1 << 12,
  kHasSeth = 1 << 13,
  kBulkControl = 1 << 14,
};

// Returns zero for a reserved opcode.
constexpr unsigned TraitsOf(Opcode opcode) {
  using enum Opcode;
  // clang-format off
  switch (opcode) {
    case kSendFirst:              return kSend | kFirst | kHasPayload;
    case kSendMiddle:             return kSend | kHasPayload;
    case kSendLast:               return kSend | kLast | kHasPayload;
    case kSendLastWithImmediate:  return kSend | kLast | kHasImmediate | kHasPayload;
    case kSendLastWithInvalidate: return kSend | kLast | kHasIeth | kHasPayload;
    case kSendOnly:               return kSend | kOnly | kHasPayload;
    case kSendOnlyWithImmediate:  return kSend | kOnly | kHasImmediate | kHasPayload;
    case kSendOnlyWithInvalidate: return kSend | kOnly | kHasIeth | kHasPayload;
    case kWriteFirst:             return kWrite | kFirst | kHasReth | kHasPayload;
    case kWriteMiddle:            return kWrite | kHasPayload;
    case kWriteLast:              return kWrite | kLast | kHasPayload;
    case kWriteLastWithImmediate: return kWrite | kLast | kHasImmediate | kHasPayload;
    case kWriteOnly:              return kWrite | kOnly | kHasReth | kHasPayload;
    case kWriteOnlyWithImmediate: return kWrite | kOnly | kHasReth | kHasImmediate | kHasPayload;
    case kReadRequest:            return kOnly | kHasReth;
    case kCompareSwap:
    case kFetchAdd:               return kOnly | kHasAtomicEth;
    case kFlush:                  return kOnly | kHasFeth | kHasReth;
    case kAtomicWrite:            return kOnly | kHasReth | kHasPayload;
    case kReadResponseFirst:      return kResponse | kFirst | kHasAeth | kHasPayload;
    case kReadResponseMiddle:     return kResponse | kHasPayload;
    case kReadResponseLast:       return kResponse | kLast | kHasAeth | kHasPayload;
    case kReadResponseOnly:       return kResponse | kOnly | kHasAeth | kHasPayload;
    case kAcknowledge:            return kResponse | kOnly | kHasAeth;
    case kAtomicAcknowledge:      return kResponse | kOnly | kHasAeth | kHasAtomicAckEth;
    case kBulkStatus:             return kBulkControl | kHasSeth | kHasPayload;
    case kBulkResync:
    case kBulkOffer:              return kBulkControl;
  }
  // clang-format on
  return 0;
}

constexpr bool Carries(Service service, Opcode opcode) {
  switch (service) {
    case Service::kRc:
      return TraitsOf(opcode) != 0 && !(TraitsOf(opcode) & kBulkControl);
    case Service::kXrc:
      return TraitsOf(opcode) != 0 && opcode <= Opcode::kSendOnlyWithInvalidate;
    case Service::kBulk:
      return TraitsOf(opcode) != 0 && opcode != Opcode::kAcknowledge &&
             opcode != Opcode::kBulkOffer;
    case Service::kUc:
      return opcode <= Opcode::kWriteOnlyWithImmediate;
    case Service::kUd:
      return opcode == Opcode::kSendOnly || opcode == Opcode::kSendOnlyWithImmediate;
    case Service::kCnp:
      return opcode == kCnpOpcode;
  }
  return false;
}

// The opcodes of one kind of message, by a packet's place in it.
struct OpcodeFamily {
  Opcode first, middle, last, only;

  constexpr Opcode At(bool is_first, bool is_last) const {
    if (is_first) return is_last ? only : first;
    return is_last ? last : middle;
  }
};

}  // namespace verbsd::wire
