#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/bytes.h"

namespace verbsd::wire {

inline constexpr size_t kIcrcSize = 4;

// The invariant CRC that ends a RoCEv2 packet (IBTA annex A17.3.3). An object holds the CRC of one
// pair of IP and UDP headers, so each packet that has those headers takes one pass over its UDP
// payload. A payload must have room for a BTH and the ICRC.
//
// A CRC is linear, so a change of the IPv4 identification needs no new pass over the headers. The
// methods that take an identification expect the headers to have 0 there, and ignore it for IPv6.
class Icrc {
 public:
  Icrc() = default;
  explicit Icrc(Bytes headers);

  void Seal(MutableBytes payload, uint16_t identification = 0) const;
  bool Verify(Bytes payload) const { return Syndrome(payload, 0) == 0; }

  // Verifies a payload that ParsePacket has accepted and whose identification is unknown, as a UDP
  // socket does not report it. Returns the identification for which the ICRC is right, if there is
  // one, which leaves 16 of its 32 bits as a check. A right guess saves time.
  std::optional<uint16_t> FindIdentification(Bytes payload, uint16_t guess) const;

 private:
  uint32_t Compute(Bytes payload, uint16_t identification) const;
  uint32_t Syndrome(Bytes payload, uint16_t identification) const;

  uint32_t of_headers_ = 0;
  bool v4_ = false;
};

// Seals a whole datagram, from the IP header to the ICRC.
void SealIcrc(MutableBytes datagram);

}  // namespace verbsd::wire
