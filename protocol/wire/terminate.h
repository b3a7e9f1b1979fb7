#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/counters.h"
#include "protocol/wire/ddp.h"
#include "protocol/wire/terminate_errors.h"

// RDMAP's Terminate message (RFC 5040 4.8).
namespace verbsd::wire {

#define VERBSD_ERROR(id, number, name, words) k##id = number,
enum class TermError : uint16_t {
  VERBSD_TERMINATES_THAT_WE_SEND(VERBSD_ERROR) VERBSD_TERMINATES_OF_OTHERS(VERBSD_ERROR)
};
#undef VERBSD_ERROR

// The layer and the error type.
enum class TermType : uint8_t {
  kRemoteProtection = 0x01,
  kRemoteOperation = 0x02,
  kTaggedBuffer = 0x11,
  kUntaggedBuffer = 0x12,
};

constexpr TermType TypeOf(TermError error) {
  return static_cast<TermType>(static_cast<uint16_t>(error) >> 8);
}

struct TermInfo {
  TermError error;
  const char* words;
  PortCounter received;
  std::optional<PortCounter> sent;
};

// That of kUnknown, for a number that is not in the table.
const TermInfo& InfoOf(TermError error);

struct Terminate {
  TermError error = TermError::kUnknown;
  // The segment at fault, if its header came. Its payload is a Read Request's header, or nothing.
  std::optional<Segment> culprit;
};

// Attaches those headers of `ulpdu`, the segment at fault, that the error calls for.
std::vector<uint8_t> EmitTerminate(TermError error, Bytes ulpdu);
// Also reads the layout of Linux's siw, which has its bit fields the wrong way round.
Terminate ParseTerminate(Bytes payload);

}  // namespace verbsd::wire
