#pragma once

#include <filesystem>
#include <span>
#include <string>

#include <nlohmann/json.hpp>

#include "datapath/os/posix.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::verbsctl {

using Json = nlohmann::ordered_json;

// Connects to the daemon that a program would find, or else the user's private one, or throws.
UniqueFd Connect();
UniqueFd ConnectTo(const std::filesystem::path& runtime_dir);

// Returns an error message if the host's daemon denies this user access, or else an empty string.
std::string ExplainAccessDenied();

struct Answer {
  UniqueFd fd;  // It is the descriptor that the reply carried, if any.
  uint64_t token;
  std::vector<uint8_t> body;
};

// Sends a request and waits for the reply. Throws std::system_error if there is none, and
// std::runtime_error if it is a refusal.
Answer Call(const UniqueFd& connection, const abi::Request& request, Bytes body = {},
            std::span<const int> fds = {});

inline Bytes BytesOf(const std::string& text) {
  return {reinterpret_cast<const uint8_t*>(text.data()), text.size()};
}

// Requests a report, and maps the file in which the daemon returns it. The file has its contents
// only while the connection is open.
Mapping MapReport(const UniqueFd& connection, abi::Topic topic, Bytes body = {});

// Connects, and returns a report that is in JSON.
Json FetchReport(abi::Topic topic);

// Returns the device of that name. If there is none, it throws an error that lists the others.
const Json& FindDevice(const Json& devices, const std::string& name);

}  // namespace verbsd::verbsctl
