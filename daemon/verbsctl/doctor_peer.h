#pragma once

#include "daemon/verbsctl/findings.h"

// `verbsctl doctor --peer` has the daemon probe the path to one host, and judges the result.
namespace verbsd::verbsctl {

// `name` may be an address, and `port` is zero if the user has named none. `devices` is from the
// daemon's status.
void CheckPeer(Findings& findings, const std::string& name, uint16_t port, const Json& devices);

}  // namespace verbsd::verbsctl
