#pragma once

#include <cstddef>

#include "protocol/bytes.h"

// The invariant CRC that ends a RoCEv2 packet (IBTA annex A17.3.3). These functions take a whole
// datagram, from the IP header to the ICRC, that has at least a BTH.
namespace verbsd::wire {

inline constexpr size_t kIcrcSize = 4;

void SealIcrc(MutableBytes datagram);
bool VerifyIcrc(Bytes datagram);

// Verifies a datagram that ParsePacket has accepted and whose IPv4 identification is unknown, as a
// UDP socket does not report it. Returns true if the ICRC is right for some identification, which
// leaves 16 of its 32 bits as a check. For IPv6 it is the same as VerifyIcrc.
bool VerifyIcrcOfAnyIdentification(Bytes datagram);

}  // namespace verbsd::wire
