#pragma once

#include <algorithm>
#include <vector>

#include "protocol/verbs/limits.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::daemon {

// Updates a GID table as Linux's rxe does: index 0 is derived from the MAC address, and the
// interface's addresses follow, IPv4 first. An entry never moves, since programs hold its index. A
// free entry is all zeros. Addresses that do not fit are left out.
inline void UpdateGidTable(std::vector<wire::IpAddress>& table, const wire::MacAddress& mac,
                           std::vector<wire::IpAddress> addresses) {
  table.resize(verbs::kGidTableSize);
  table[0] = wire::LinkLocalAddress(mac);
  for (auto entry = table.begin() + 1; entry != table.end(); ++entry) {
    if (*entry == table[0] || std::ranges::count(addresses, *entry) == 0) *entry = {};
  }

  std::ranges::stable_partition(addresses, &wire::IpAddress::is_v4);
  for (const wire::IpAddress& address : addresses) {
    if (std::ranges::count(table, address) != 0) continue;
    const auto free = std::ranges::find(table, wire::IpAddress{});
    if (free != table.end()) *free = address;
  }
}

}  // namespace verbsd::daemon
