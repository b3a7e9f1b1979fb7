#pragma once

#include "daemon/net/socket_address.h"
#include "daemon/verbsctl/findings.h"

// `verbsctl doctor --peer` has the daemon probe the path to one host, and judges the result.
namespace verbsd::verbsctl {

// Takes a name or an address, and throws if there is no such host.
daemon::SocketAddress ResolvePeer(const std::string& host, uint16_t port);
// `devices` is from the daemon's status. A peer's port of zero means that the user has named none.
void CheckPeer(Findings& findings, const daemon::SocketAddress& peer, const Json& devices);

}  // namespace verbsd::verbsctl
