#pragma once

#include <vector>

#include "protocol/wire/ethernet.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::daemon {

// Brings a GID table up to date, as Linux rxe keeps one: index 0 comes from the MAC address, then
// the interface's addresses, IPv4 first. An entry never moves, since programs hold its index; a
// free one is all zeros. Addresses that do not fit are left out.
void UpdateGidTable(std::vector<wire::IpAddress>& table, const wire::MacAddress& mac,
                    std::vector<wire::IpAddress> addresses);

}  // namespace verbsd::daemon
