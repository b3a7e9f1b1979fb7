#include <algorithm>
#include <iostream>

#include "config/values.h"
#include "daemon/verbsctl/commands.h"

namespace verbsd::verbsctl {
namespace {

constexpr const char* kUsage = R"(Usage: verbsctl COMMAND

  run [OPTION]... -- PROGRAM [ARGUMENT]...
        Runs a program with verbsd's RDMA devices. If the host has no daemon, starts a private one
        that reaches only this host and leaves when unused.
          --device NAME   show the program only this device
          --private       use a private daemon even if the host has one, running or not
          --name NAME     have that daemon call roce_lo, or DEVICE, something else
          --share-pages   move registered memory to pages that the daemon maps too
  status [--json]
        Shows the daemon's devices, workers and limits.
  res [qp|cq|mr|cm_id] [--device NAME] [--pid PID] [--json]
        Lists the objects that programs hold.
  counters [DEVICE] [--nonzero] [--json]
        Shows each device's and port's counters.
  top [--interval TIME] [--count N] [--json]
        Shows rates and worker load as they change.
  capture DEVICE [-w FILE] [--snaplen BYTES] [--qp QPN] [--pid PID] [--count N] [--duration TIME]
        Writes the device's packets as pcapng, for Wireshark.
  debug [--device NAME] [--qp QPN] [--pid PID] [--count N] [--duration TIME]
        Traces the packets, states and completions of QPs.
  doctor [--json]
        Checks the set-up, and names remedies.
  --version, --help

Root and the daemon's own user see every program. Others see their own.
VERBSD_RUNTIME_DIR says which daemon to use.
)";

int Dispatch(Arguments words) {
  static const std::map<std::string, int (*)(Arguments)> commands{
      {"run", Run}, {"status", Status},   {"res", Res},     {"counters", Counters},
      {"top", Top}, {"capture", Capture}, {"debug", Debug}, {"doctor", Doctor}};
  if (words.empty()) throw UsageError("name a command");
  const std::string command = words.front();
  const auto asks_for_help = [](const std::string& word) {
    return word == "--help" || word == "-h";
  };
  if (std::ranges::any_of(words.first(std::min<size_t>(words.size(), 2)), asks_for_help)) {
    std::cout << kUsage;
    return 0;
  }
  if (command == "--version") {
    std::cout << "verbsctl " VERBSD_VERSION "\n";
    return 0;
  }
  if (commands.contains(command)) return commands.at(command)(words);
  std::vector<std::string> names;
  names.reserve(commands.size());
  for (const auto& [name, run] : commands) names.push_back(name);
  throw UsageError("unknown command '" + command + "': the nearest is " +
                   config::Nearest(command, names));
}

}  // namespace
}  // namespace verbsd::verbsctl

int main(int argc, char** argv) {
  using namespace verbsd::verbsctl;
  try {
    verbsd::ReserveStandardStreams();
    return Dispatch({argv + 1, argv + argc});
  } catch (const UsageError& mistake) {
    std::cerr << "verbsctl: " << mistake.what() << "; see verbsctl --help\n";
    return 2;
  } catch (const std::exception& failure) {
    std::cerr << "verbsctl: " << failure.what() << "\n";
    return 1;
  }
}
