#pragma once

#include <cstdint>

#include "protocol/evidence.h"

namespace verbsd::daemon {

// What has become of the packets that were sent to one port of a host.
enum class PortReply : uint8_t {
  kNone,
  kOpen,
  kRefused,      // The host says that nothing has the port.
  kProhibited,   // A firewall says that it rejects them.
  kUnreachable,  // There is no route, or the last hop gets no answer to ARP.
  kUntried,      // The daemon could not open a socket.
  kBlockedHere,  // This host's firewall did not let them out.
};

// Sizes are those of IP datagrams, and zero if unknown.
struct PathSizes {
  uint32_t longest_passed = 0;
  uint32_t shortest_lost = 0;
};

// What a PeerProbe has found.
struct PathFacts {
  bool tried_roce = false;
  PortReply roce = PortReply::kNone;
  uint32_t roce_requests = 0;
  uint32_t roce_replies = 0;
  Duration round_trip{};
  PortReply tcp = PortReply::kNone;
  PathSizes sizes;

  bool tcp_is_answered() const { return tcp == PortReply::kOpen || tcp == PortReply::kRefused; }
  // The host has answered on the transport that is in question.
  bool is_reached() const { return tried_roce ? roce == PortReply::kOpen : tcp_is_answered(); }
  bool loses_many() const {
    return roce == PortReply::kOpen && 4 * roce_replies <= 3 * roce_requests;
  }
};

// Names the one cause that the evidence and the facts support.
Cause Diagnose(const Evidence& evidence, const PathFacts& facts);

}  // namespace verbsd::daemon
