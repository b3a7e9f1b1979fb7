#pragma once

#include <cstdint>

#include "protocol/wire/identifiers.h"

// RDMAP's opcodes and headers (RFC 5040 4), with the extensions of RFC 7306.
namespace verbsd::wire {

enum class RdmapOpcode : uint8_t {
  kWrite = 0,
  kReadRequest = 1,
  kReadResponse = 2,
  kSend = 3,
  kSendInvalidate = 4,
  kSendSolicited = 5,
  kSendSolicitedInvalidate = 6,
  kTerminate = 7,
  kImmediate = 8,
  kImmediateSolicited = 9,
  kAtomicRequest = 10,
  kAtomicResponse = 11,
};

// The DDP queue numbers of untagged messages.
inline constexpr uint32_t kSendQueue = 0;
inline constexpr uint32_t kRequestQueue = 1;
inline constexpr uint32_t kTerminateQueue = 2;
inline constexpr uint32_t kAtomicResponseQueue = 3;
inline constexpr uint32_t kQueueCount = 4;

constexpr bool IsTagged(RdmapOpcode opcode) {
  return opcode == RdmapOpcode::kWrite || opcode == RdmapOpcode::kReadResponse;
}

constexpr uint32_t QueueOf(RdmapOpcode opcode) {
  if (opcode == RdmapOpcode::kTerminate) return kTerminateQueue;
  if (opcode == RdmapOpcode::kAtomicResponse) return kAtomicResponseQueue;
  const bool request = opcode == RdmapOpcode::kReadRequest || opcode == RdmapOpcode::kAtomicRequest;
  return request ? kRequestQueue : kSendQueue;
}

constexpr bool IsImmediate(RdmapOpcode opcode) {
  return opcode == RdmapOpcode::kImmediate || opcode == RdmapOpcode::kImmediateSolicited;
}

constexpr bool Invalidates(RdmapOpcode opcode) {
  return opcode == RdmapOpcode::kSendInvalidate || opcode == RdmapOpcode::kSendSolicitedInvalidate;
}

constexpr bool IsSolicited(RdmapOpcode opcode) {
  return opcode == RdmapOpcode::kSendSolicited || opcode == RdmapOpcode::kSendSolicitedInvalidate ||
         opcode == RdmapOpcode::kImmediateSolicited;
}

struct ReadRequest {
  BeMemoryKey sink_stag;
  Be64 sink_offset;
  Be32 size;
  BeMemoryKey source_stag;
  Be64 source_offset;
};
static_assert(sizeof(ReadRequest) == 28);

struct AtomicRequest {
  static constexpr uint32_t kFetchAdd = 0, kCompareSwap = 2, kOpcodeMask = 0xf;

  Be32 opcode;
  Be32 identifier;
  BeMemoryKey stag;
  Be64 offset;
  Be64 add_or_swap;
  Be64 add_or_swap_mask;
  Be64 compare;
  Be64 compare_mask;
};
static_assert(sizeof(AtomicRequest) == 52);

struct AtomicResponse {
  Be32 identifier;
  Be64 original_value;
};

// Verbs uses only the first four of these eight bytes (RFC 7306 6.2).
struct ImmediateData {
  uint32_t value = 0;  // In network order, as verbs keeps it.
  uint32_t unused = 0;
};

}  // namespace verbsd::wire
