#include "daemon/verbsctl/run.h"

#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>
#include <iostream>
#include <thread>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>

#include "config/settings.h"
#include "config/values.h"
#include "daemon/control/runtime_dir.h"
#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/connection.h"
#include "daemon/verbsctl/daemon_launcher.h"
#include "daemon/verbsctl/installation.h"
#include "daemon/verbsctl/shim_reach.h"
#include "daemon/verbsctl/supervisor.h"
#include "daemon/verbsctl/trial.h"
#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/sanitizers.h"

namespace verbsd::verbsctl {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

constexpr Duration kStartTimeout = 30s;
// A new daemon exits if another run is testing the lock just then.
constexpr int kStartTries = 3;
// This is long enough for systemd to restart the host's daemon.
constexpr Duration kRestartTimeout = 5s;

// What a run asks of a private daemon.
struct DaemonOptions {
  std::vector<std::string> names;
  int log_level = 0;  // It is a syslog priority, or zero if the run names none.
};

int ParseLogLevel(const std::string& text) {
  int level = 0;
  config::WithFlagName("--log-level", [&] {
    level = config::kLogLevels[config::ParseChoice(text, config::kLogLevelNames)];
  });
  return level;
}

// Forks twice, because the program that this process executes may wait for all of its children.
// Returns a pipe that hangs up when the daemon exits.
UniqueFd SpawnPrivateDaemon(const fs::path& dir, const DaemonOptions& wanted) {
  const DaemonLauncher launcher;
  std::vector<std::string> flags{"--private"};
  for (const std::string& name : wanted.names) flags.insert(flags.end(), {"--name", name});
  // The lease sets the level too, but only once the daemon has started.
  if (wanted.log_level != 0) {
    flags.insert(flags.end(), {"--log-level", config::LogLevelName(wanted.log_level)});
  }
  const std::string doing = "starting a daemon";
  const UniqueFd log = DaemonLauncher::OpenLog(dir);
  std::array<int, 2> ends{};
  CheckCall(pipe2(ends.data(), O_CLOEXEC | O_NONBLOCK), doing);
  const UniqueFd alive(ends[1]);

  // Process 1 of a container would adopt the daemon. So there the middle process stays, and has no
  // exit signal, which hides it from wait(2).
  const bool is_init = getpid() == 1;
  const pid_t child =
      CheckCall(is_init ? static_cast<pid_t>(syscall(SYS_clone, 0, 0, 0, 0, 0)) : fork(), doing);
  if (child == 0) {
    if (setsid() < 0 || fork() != 0) {
      closefrom(STDIN_FILENO);
      if (is_init) wait(nullptr);
      _exit(0);
    }
    launcher.Execute(dir, flags, alive, log);
  }
  if (!is_init) waitpid(child, nullptr, 0);
  return UniqueFd(ends[0]);
}

// A lease keeps a private daemon running until this process exits, since the program may be slow to
// open a device. Returns false if no daemon answers, and throws if one refuses.
bool TakeLease(const fs::path& dir, uint64_t log_level) {
  const UniqueFd connection(abi::Connect(dir.c_str()));
  if (!connection) return false;
  UniqueFd holder(static_cast<int>(syscall(SYS_pidfd_open, getpid(), 0)));
  // On a kernel without pidfds, the daemon watches a pipe whose write end the program inherits.
  if (std::array<int, 2> ends{}; !holder && pipe(ends.data()) == 0) holder = UniqueFd(ends[0]);
  try {
    const abi::Request lease{
        .call = abi::Call::kLease, .argument = log_level, .run = EnclosingRun()};
    if (Call(connection, lease, {}, std::array{holder.get()}).token != lease.run) {
      LeaveEnclosingRun("the daemon in " + dir.string());
    }
    return true;
  } catch (const std::system_error&) {
    return false;  // The daemon was exiting.
  }
}

// A daemon that exits at once has either failed, or found the directory locked by another. That one
// may serve another network namespace, so each attempt chooses the directory again.
fs::path LeasePrivateDaemon(const DaemonOptions& wanted) {
  const auto choose = [] { return fs::absolute(abi::PrivateRuntimeDir().data()); };
  fs::path dir;
  UniqueFd starting;
  int tries = 0;
  for (const Time deadline = Now() + kStartTimeout; Now() < deadline;
       std::this_thread::sleep_for(10ms)) {
    dir = choose();
    if (TakeLease(dir, wanted.log_level) && dir == choose()) return dir;
    if (char none = 0; starting && read(starting.get(), &none, 1) != 0) continue;
    starting = {};
    UniqueFd lock = daemon::LockRuntimeDir(dir, true);
    if (!lock) continue;
    if (++tries > kStartTries) break;
    // The tries share a log, so that their failures do not displace the last daemon's.
    if (tries == 1) DaemonLauncher::RotateLog(dir);
    lock = {};
    starting = SpawnPrivateDaemon(dir, wanted);
  }
  // A daemon cannot log that it has no room for its log.
  const fs::space_info space = fs::space(dir);
  const bool is_full = space.capacity != 0 && space.available == 0;
  throw std::runtime_error(
      "no daemon would start in " + dir.string() + ": " +
      (is_full ? "its file system is full" : DaemonLauncher::LastLogLine(dir)));
}

// A private daemon never stands in for the host's. Its devices would have the same names, and no
// other host could reach the program.
fs::path LeaseDaemon(const DaemonOptions& wanted) {
  if (const std::string why = ExplainAccessDenied(); !why.empty()) {
    if (abi::Setting("VERBSD_RUNTIME_DIR") != nullptr) throw std::runtime_error(why);
    std::cerr << "verbsctl: using a private daemon, since " << why << '\n';
  }
  for (const Time deadline = Now() + kRestartTimeout;; std::this_thread::sleep_for(20ms)) {
    const abi::DirName found = abi::FindRuntimeDir();
    if (!abi::IsHostsDir(found)) return LeasePrivateDaemon(wanted);
    fs::path dir = fs::absolute(found.data());
    if (TakeLease(dir, wanted.log_level)) return dir;
    if (Now() < deadline) continue;
    throw std::runtime_error(
        "the host's daemon does not answer in " + dir.string() +
        ": start it, or use `verbsctl run --private` for one that reaches only this host. If it "
        "is gone for good, remove that directory");
  }
}

void CheckDevices(const fs::path& dir, const std::string& wanted, const char* advice = "") {
  const fs::path served = dir / "sys/class/infiniband";
  for (const absl::string_view part : absl::StrSplit(wanted, ',', absl::SkipEmpty())) {
    const std::string name(part);
    if (name.find('/') == name.npos && fs::exists(served / name)) continue;
    std::string message = "there is no device '" + name + "'. The daemon serves:";
    for (const auto& entry : fs::directory_iterator(served)) {
      message += " " + entry.path().filename().string();
    }
    throw std::runtime_error(message + advice);
  }
}

// A log level does not change what the program does, so the run goes on without it.
void WarnOfOtherLogLevel(const fs::path& dir, int wanted) {
  const UniqueFd connection = ConnectTo(dir);
  const Mapping report = MapReport(connection, abi::Topic::kOverview);
  const Json status = Json::parse(report.bytes().begin(), report.bytes().end()).at("status");
  const std::string level = status.at("log_level");
  if (level == config::LogLevelName(wanted)) return;
  std::cerr << (status.at("private").get<bool>()
                    ? "verbsctl: the private daemon logs at " + level +
                          " while another run needs that: set VERBSD_RUNTIME_DIR to start another\n"
                    : "verbsctl: --log-level does not reach the host's daemon, which logs at " +
                          level + ": change its logging.level, or add --private\n");
}

// The shim goes last in LD_PRELOAD, so that librspreload or a sanitizer keeps its precedence.
void Preload(const fs::path& shim) {
  const char* others = abi::Setting("LD_PRELOAD");
  const std::string list = others != nullptr ? others + (":" + shim.string()) : shim.string();
  setenv("LD_PRELOAD", list.c_str(), 1);

  // The shim gives ASan this default too, but a program that has defaults of its own hides the
  // shim's. Of two values for an option the last counts, so the user's stay in force.
  std::string options = abi::kAsanOptions;
  if (const char* users = abi::Setting("ASAN_OPTIONS")) absl::StrAppend(&options, ":", users);
  setenv("ASAN_OPTIONS", options.c_str(), 1);
}

}  // namespace

int Run(const Options& options) { return RunUnderShim(options, *options.program); }

int RunUnderShim(const Options& options, const std::string& subject) {
  const std::string devices = absl::StrJoin(options.visible_devices, ",");
  std::string new_names;
  for (const std::string& value : options.names) {
    const std::string name = value.substr(value.find('=') + 1);
    config::WithFlagName("--name", [&] { new_names += config::ParseDeviceName(name) + ","; });
  }
  const DaemonOptions wanted{options.names,
                             options.log_level ? ParseLogLevel(*options.log_level) : 0};

  const fs::path shim = FindPreloadableShim();
  Preload(shim);
  const fs::path dir = options.is_private ? LeasePrivateDaemon(wanted) : LeaseDaemon(wanted);
  CheckDevices(dir, new_names,
               "\n--name counts only when this run starts the daemon: wait until it has left, or "
               "set VERBSD_RUNTIME_DIR to start another");
  CheckDevices(dir, devices);
  if (wanted.log_level != 0) WarnOfOtherLogLevel(dir, wanted.log_level);
  if (options.share_pages) setenv("VERBSD_SHARE_PAGES", "1", 1);
  setenv("VERBSD_RUNTIME_DIR", dir.c_str(), 1);
  if (!devices.empty()) setenv("VERBSD_DEVICES", devices.c_str(), 1);

  WarnIfShimCannotReach(subject, shim);
  if (options.is_trial()) return RunTrial(options, {dir}, Supervisor());
  // There is no fork, so signals and the exit status pass directly between program and caller.
  return Execute(options.program);
}

}  // namespace verbsd::verbsctl
