#pragma once

#include <vector>

#include "protocol/wire/ethernet.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::daemon {

// Updates a GID table as Linux's rxe does: index 0 is derived from the MAC address, and the
// interface's addresses follow, IPv4 first. An entry never moves, since programs hold its index. A
// free entry is all zeros. Addresses that do not fit are left out.
void UpdateGidTable(std::vector<wire::IpAddress>& table, const wire::MacAddress& mac,
                    std::vector<wire::IpAddress> addresses);

}  // namespace verbsd::daemon
