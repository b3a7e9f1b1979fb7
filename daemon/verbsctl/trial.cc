#include "daemon/verbsctl/trial.h"

#include <iostream>

#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

#include "daemon/fault/spec_parser.h"
#include "daemon/verbsctl/connection.h"
#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/testing.h"

namespace verbsd::verbsctl {
namespace {

// The run, as one daemon knows it.
struct Attendance {
  UniqueFd connection;
  UniqueFd findings;
};

// A fault's SPEC, with the defaults that all the daemons must share.
struct SharedSpec {
  std::string text;
  std::optional<std::string> to_repeat;  // It is set if the user gave no seed, and one matters.
};

// In a lab both ends of a packet have the fault, so it is to meet it only as it leaves.
SharedSpec Complete(const std::string& text, bool is_in_lab) {
  const datapath::FaultSpec spec = daemon::ParseFaultSpec(text);
  SharedSpec shared{text};
  if (!spec.seed && spec.makes_choices()) {
    shared.to_repeat = shared.text += absl::StrCat(",seed=", Random());
  }
  if (is_in_lab && spec.kind == datapath::FaultSpec::Kind::kPackets && !spec.direction) {
    shared.text += ",direction=out";
  }
  return shared;
}

Attendance Attend(const std::filesystem::path& dir, uint64_t number, const Options& options) {
  const abi::RunOptions run{.checks = options.check, .ignored = options.ignored_findings};
  Attendance attendance{ConnectTo(dir)};
  attendance.findings =
      Call(attendance.connection,
           {.call = abi::Call::kStartRun, .argument = number, .run = EnclosingRun()}, AsBytes(run))
          .fd;
  return attendance;
}

// Returns false once the daemon has hung up.
bool ShowFindings(int socket) {
  std::array<char, 2 * abi::kMaxBody> line;
  for (;;) {
    const ssize_t size = recv(socket, line.data(), line.size(), MSG_DONTWAIT);
    if (size <= 0) return size < 0 && errno == EAGAIN;
    std::cerr << absl::StrCat("verbsctl: check: ", std::string(line.data(), size), "\n");
  }
}

// Returns whether the run has passed.
bool Judge(const Options& options, const std::vector<Attendance>& daemons) {
  abi::RunResult total;
  for (const Attendance& daemon : daemons) {
    try {
      const Answer answer = Call(daemon.connection, {.call = abi::Call::kEndRun});
      Bytes body = answer.body;
      const auto result = Take<abi::RunResult>(body);
      total.findings += result.findings;
      total.has_traffic |= result.has_traffic;
    } catch (const std::system_error& failure) {
      std::cerr << "verbsctl: the run cannot be judged, since its daemon has gone: "
                << failure.what() << '\n';
      return false;
    }
    ShowFindings(daemon.findings.get());
  }
  if (total.findings != 0) {
    std::cerr << "verbsctl: --check found " << total.findings
              << (total.findings == 1 ? " misuse" : " misuses") << " of the verbs\n";
  }
  const bool lacks_traffic = options.require_traffic && total.has_traffic == 0;
  if (lacks_traffic) {
    std::cerr << "verbsctl: --require-traffic: the run completed no RDMA work request. If it uses "
                 "MPI, UCX or libfabric, that may have chosen shared memory or TCP\n";
  }
  return total.findings == 0 && !lacks_traffic;
}

}  // namespace

uint64_t EnclosingRun() {
  uint64_t number = 0;
  const char* text = abi::Setting(abi::kRunVariable);
  return text != nullptr && absl::SimpleHexAtoi(text, &number) ? number : 0;
}

void LeaveEnclosingRun(const std::string& daemons) {
  std::cerr << "verbsctl: the --fault, --check and --require-traffic of an enclosing command do "
               "not reach "
            << daemons << ": give them to this one\n";
  unsetenv(abi::kRunVariable);
}

int RunTrial(const Options& options, const std::vector<std::filesystem::path>& runtime_dirs,
             const Supervisor& supervisor) {
  std::vector<SharedSpec> faults;
  faults.reserve(options.faults.size());
  for (const std::string& text : options.faults) {
    faults.push_back(Complete(text, runtime_dirs.size() > 1));
  }
  const uint64_t number = Random<uint64_t>() | 1;
  std::vector<Attendance> daemons;
  std::vector<int> sockets;
  for (const std::filesystem::path& dir : runtime_dirs) {
    const uint64_t position = daemons.size();
    sockets.push_back(daemons.emplace_back(Attend(dir, number, options)).findings.get());
    for (const SharedSpec& fault : faults) {
      Call(ConnectTo(dir), {.call = abi::Call::kAddFault, .argument = position, .run = number},
           BytesOf(fault.text));
    }
  }
  if (options.is_trial()) setenv(abi::kRunVariable, absl::StrCat(absl::Hex(number)).c_str(), 1);

  const int status = supervisor.Await(supervisor.Spawn(options.program), sockets, ShowFindings);
  const bool has_passed = (!options.check && !options.require_traffic) || Judge(options, daemons);
  if (has_passed && status == 0) return 0;
  for (const SharedSpec& fault : faults) {
    if (fault.to_repeat) {
      std::cerr << "verbsctl: to repeat this run's choices, use --fault " << *fault.to_repeat
                << '\n';
    }
  }
  return status != 0 ? Supervisor::ExitLike(status) : 1;
}

}  // namespace verbsd::verbsctl
