#pragma once

#include <cstdint>
#include <optional>

#include "protocol/time.h"

namespace verbsd {

// Why something has failed. datapath/incident/causes.cc has each one's name, meaning and remedy.
enum class Cause : uint8_t {
  // The path.
  kUnanswered,  // The peer does not answer, and the reason is not known yet.
  kPathMtu,
  kLocalMtu,
  kPathMtuOrPeerQp,
  kNoDaemon,
  kOneWay,
  kRocePortFiltered,
  kTcpPortFiltered,
  kProhibited,
  kLocalFirewall,
  kHostSilent,
  kUnreachable,
  kPortDown,
  kLoss,
  kCorruption,
  kOverrun,
  kUnsent,
  kInjected,
  // The peer.
  kPeerQp,
  kDeafQp,
  kWrongPsn,
  kPeerHasNoReceives,
  kPeerNotReading,
  kPeerClosed,
  kNoListener,
  kNotAccepted,
  kRejected,
  kIncompatible,
  kStrayPackets,
  // The program.
  kNoReceives,
  kAccess,
  kInvalidRequest,
  kCqOverflow,
  kStalledMemory,
  kMisuse,
  kLimit,
};

// What a QP or a connection has seen while it has waited for its peer.
struct Evidence {
  std::optional<Cause> evident;  // If this is set, there is no need to probe the path.
  // This is the cause if a probe finds nothing wrong with the path.
  Cause by_elimination = Cause::kUnanswered;
  Time since{};  // When the wait began.

  bool hears_peer = false;   // The peer has gone on sending requests of its own.
  bool is_answered = false;  // It has gone on responding, though not to the packet that matters.
  // The size of the IP datagram that is waited for, and of the longest that has ever got through.
  uint32_t waiting_size = 0;
  uint32_t longest_passed = 0;
};

}  // namespace verbsd
