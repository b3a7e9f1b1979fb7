#include <iostream>

#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/connection.h"

// The commands that change a running daemon's faults. show.cc lists them.
namespace verbsd::verbsctl {

int AddFault(const Options& options) {
  std::cout
      << Call(Connect(), {.call = abi::Call::kAddFault}, BytesOf(options.faults.front())).token
      << '\n';
  return 0;
}

int ClearFaults(const Options& options) {
  Call(Connect(), {.call = abi::Call::kClearFaults, .argument = options.fault_id.value_or(0)});
  return 0;
}

}  // namespace verbsd::verbsctl
