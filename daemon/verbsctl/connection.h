#pragma once

#include <span>
#include <string>

#include <nlohmann/json.hpp>

#include "daemon/control/topics.h"
#include "datapath/os/posix.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::verbsctl {

using Json = nlohmann::ordered_json;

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

// Connects, and returns the daemon's report on a topic.
Json Fetch(daemon::Topic topic);

// Returns the device of that name. If there is none, it throws an error that lists the others.
const Json& DeviceIn(const Json& devices, const std::string& name);

}  // namespace verbsd::verbsctl
