#include <iostream>

#include "daemon/verbsctl/commands.h"
#include "verbs_shim/abi/socket.h"

namespace verbsd::verbsctl {
namespace {

constexpr const char* kUsage = R"(Usage: verbsctl COMMAND

  run [--device NAME]... [--share-pages] -- PROGRAM [ARGUMENT]...
        Runs a program with verbsd's RDMA devices. If no daemon is running, starts a private one
        that reaches only this host and leaves when unused.
          --device NAME   show the program only this device
          --share-pages   move registered memory to pages that the daemon maps too
  status [--json]
        Shows the daemon's devices and how many resources its clients hold.
  counters [--json]
        Shows each device's and port's counters.
  --version, --help

VERBSD_RUNTIME_DIR says which daemon to use.
)";

int Dispatch(Arguments words) {
  if (words.empty()) throw UsageError("name a command");
  const std::string command = words.front();
  if (command == "run") return Run(words.subspan(1));
  if (command == "status" || command == "counters") return Show(command, words.subspan(1));
  if (command == "--help" || command == "-h") {
    std::cout << kUsage;
  } else if (command == "--version") {
    std::cout << "verbsctl " VERBSD_VERSION "\n";
  } else {
    throw UsageError("unknown command '" + command + "'");
  }
  return 0;
}

}  // namespace

UniqueFd Ask(const UniqueFd& connection, abi::Call call, std::span<const int> fds) {
  const std::string doing = "asking the daemon";
  abi::Reply reply;
  abi::Descriptors received;
  CheckCall(abi::SendMessage(connection.get(), abi::Request{.call = call}, {}, fds) ? 0 : -1,
            doing);
  const ssize_t size = abi::ReceiveMessage(connection.get(), reply, {}, received);
  if (reply.version != abi::kVersion) {
    throw std::runtime_error(
        "the daemon is of another version: restart it, or use its own verbsctl");
  }
  CheckCall(size, doing);
  if (reply.error != 0) throw std::system_error(reply.error, std::generic_category(), doing);
  return UniqueFd(received.fds[0]);
}

}  // namespace verbsd::verbsctl

int main(int argc, char** argv) {
  using namespace verbsd::verbsctl;
  try {
    return Dispatch({argv + 1, argv + argc});
  } catch (const UsageError& mistake) {
    std::cerr << "verbsctl: " << mistake.what() << "; see verbsctl --help\n";
    return 2;
  } catch (const std::exception& failure) {
    std::cerr << "verbsctl: " << failure.what() << "\n";
    return 1;
  }
}
