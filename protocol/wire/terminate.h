#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/counters.h"
#include "protocol/terminate_errors.h"
#include "protocol/wire/ddp.h"

// RDMAP's Terminate message (RFC 5040 4.8).
namespace verbsd::wire {

#define VERBSD_ERROR(id, number, name, description) k##id = number,
enum class TermError : uint16_t {
  VERBSD_SENT_TERMINATES(VERBSD_ERROR) VERBSD_RECEIVE_ONLY_TERMINATES(VERBSD_ERROR)
};
#undef VERBSD_ERROR

// The Layer and Error Type fields, which are the high byte of a TermError.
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
  const char* description;
  PortCounter received;
  std::optional<PortCounter> sent;
};

// Returns the entry of kUnknown for a number that is not in the table.
const TermInfo& InfoOf(TermError error);

struct Terminate {
  TermError error = TermError::kUnknown;
  // The Terminated DDP Header, if present. Its payload is the Terminated RDMA Header, or empty.
  std::optional<Segment> segment;
};

// Includes the headers of `ulpdu`, the failed segment, that figure 10 lists for the error.
std::vector<uint8_t> EmitTerminate(TermError error, Bytes ulpdu);
// Departure from RFC 5040, 4.8: this also accepts Linux's siw, which reverses the bit fields.
Terminate ParseTerminate(Bytes payload);

}  // namespace verbsd::wire
