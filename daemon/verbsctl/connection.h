#pragma once

#include <span>
#include <string>

#include <nlohmann/json.hpp>

#include "datapath/os/posix.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::verbsctl {

using Json = nlohmann::ordered_json;

// Connects to the daemon that a program would find, or else the user's private one, or throws.
UniqueFd Connect();

// Returns an error message if the host's daemon denies this user access, or else an empty string.
std::string ExplainAccessDenied();

// Sends a request and waits for the reply. Returns the descriptor that the reply carried, if any.
// Throws std::system_error if there is no reply, and std::runtime_error if it is a refusal.
UniqueFd Call(const UniqueFd& connection, const abi::Request& request, Bytes body = {},
              std::span<const int> fds = {});

// Requests a report, and maps the file in which the daemon returns it. The file has its contents
// only while the connection is open.
Mapping MapReport(const UniqueFd& connection, abi::Topic topic, Bytes body = {});

// Connects, and returns a report that is in JSON.
Json FetchReport(abi::Topic topic);

// Returns the device of that name. If there is none, it throws an error that lists the others.
const Json& FindDevice(const Json& devices, const std::string& name);

}  // namespace verbsd::verbsctl
