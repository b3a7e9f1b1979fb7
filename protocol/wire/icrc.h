#pragma once

#include <cstddef>

#include "protocol/wire/bytes.h"

// The invariant CRC that ends a RoCEv2 packet (IBTA annex A17.3.3). Both functions take a whole
// datagram, from the IP header to the ICRC, that has at least a BTH.
namespace verbsd::wire {

inline constexpr size_t kIcrcSize = 4;

void SealIcrc(MutableBytes datagram);
bool VerifyIcrc(Bytes datagram);

}  // namespace verbsd::wire
