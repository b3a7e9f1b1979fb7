#pragma once

#include "daemon/observe/overview.h"

// What verbsctl shows, as files of JSON: too much for one message.
namespace verbsd::daemon {

UniqueFd WriteReport(const Overview& overview, const Peer& reader);
UniqueFd WriteReport(const Listing& listing);

}  // namespace verbsd::daemon
