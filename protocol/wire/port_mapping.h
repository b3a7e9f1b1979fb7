#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/bytes.h"
#include "protocol/wire/ip_address.h"

// The datagrams of the iWARP port mapper, as rdma-core's iwpmd has them. An RNIC with a TCP of its
// own listens on a port that the kernel has set aside for it, and its host's mapper says which.
namespace verbsd::wire {

inline constexpr uint16_t kPortMapperPort = 3935;

struct PortMapping {
  // A Request gets an Accept or a Reject, and an Accept is repeated until it gets an Ack.
  enum class Type : uint8_t { kRequest, kAccept, kAck, kReject };
  static constexpr size_t kMaxSize = 64;

  Type type = Type::kRequest;
  uint64_t handle = 0;  // The connecting peer chooses this, and the other messages repeat it.
  // The two addresses are of one family. In an Accept and its Ack, the accepting port is TCP's.
  IpAddress connecting, accepting;
  uint16_t connecting_port = 0, accepting_port = 0;

  bool operator==(const PortMapping&) const = default;
};

// Returns nothing if the datagram is not a port mapper's.
std::optional<PortMapping> ParsePortMapping(Bytes datagram);
std::vector<uint8_t> EmitPortMapping(const PortMapping& mapping);

}  // namespace verbsd::wire
