#pragma once

#include <span>
#include <stdexcept>
#include <string>

#include "datapath/posix.h"
#include "verbs_shim/abi/messages.h"

namespace verbsd::verbsctl {

class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The words after the command's name, followed in memory by a null.
using Arguments = std::span<char*>;

// Returns only on failure, with the status that a shell would give.
int Run(Arguments arguments);

// Prints the "status" or "counters" part of the daemon's report.
int Show(const std::string& part, Arguments arguments);

// One request to a daemon. Returns the descriptor that the reply carried, if any.
UniqueFd Ask(const UniqueFd& connection, abi::Call call, std::span<const int> fds = {});

}  // namespace verbsd::verbsctl
