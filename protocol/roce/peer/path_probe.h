#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "protocol/bytes.h"
#include "protocol/wire/cm_mad.h"

namespace verbsd::roce {

// The packets with which the daemon asks whether a host's RoCE port can be reached. They touch no
// QP, and any implementation may be sent them.
class PathProbe {
 public:
  // A kernel socket sends this to UDP port 4791, since only a socket hears of ICMP errors. verbsd
  // ignores it, and others drop it as too short.
  static constexpr std::array<uint8_t, 1> kKnock{0xff};
  static bool IsKnock(Bytes udp_payload) { return std::ranges::equal(udp_payload, kKnock); }

  explicit PathProbe(uint64_t secret) : first_transaction_(secret) {}

  // Any connection manager answers a DREQ for a connection that does not exist. See GsoProof.
  wire::Mad Request(uint8_t number) const {
    return wire::Mad::Of(first_transaction_ + number, wire::Dreq{});
  }
  // Returns the number of the request that the MAD answers, if any.
  std::optional<uint8_t> Match(const wire::Mad& mad) const {
    const uint64_t number = mad.transaction - first_transaction_;
    if (mad.attribute() != wire::CmAttribute::kDrep || number > UINT8_MAX) return std::nullopt;
    return static_cast<uint8_t>(number);
  }

 private:
  uint64_t first_transaction_;
};

}  // namespace verbsd::roce
