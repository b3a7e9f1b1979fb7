#pragma once

#include <span>
#include <string>

#include "daemon/control/topics.h"
#include "datapath/os/posix.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::verbsctl {

// To the daemon that a program would find, or else a private one of the user's. Throws, with what
// to do about it, if there is none.
UniqueFd Connect();

// What to tell a user whom the system's daemon does not admit. Empty for any other.
std::string ExplainExclusion();

// One request. Returns the descriptor that the reply carried, if any.
UniqueFd Ask(const UniqueFd& connection, const abi::Request& request, Bytes body = {},
             std::span<const int> fds = {});

// Maps the file that answers a topic.
Mapping AskAbout(const UniqueFd& connection, daemon::Topic topic, Bytes body = {});

}  // namespace verbsd::verbsctl
