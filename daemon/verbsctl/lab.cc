#include <sys/wait.h>

#include <fstream>
#include <sstream>
#include <thread>

#include <absl/strings/str_cat.h>

#include "config/values.h"
#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/daemon_launcher.h"
#include "daemon/verbsctl/installation.h"
#include "daemon/verbsctl/lab_namespaces.h"
#include "daemon/verbsctl/lab_network.h"
#include "daemon/verbsctl/run.h"
#include "daemon/verbsctl/supervisor.h"
#include "daemon/verbsctl/trial.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::verbsctl {
namespace {

namespace fs = std::filesystem;

std::string NameOfHost(unsigned number) { return absl::StrCat("host", number); }

struct Host {
  fs::path dir;  // It is also the daemon's runtime directory.
  HostNamespaces namespaces;
  pid_t daemon;
};

void NameHosts(unsigned count) {
  const std::string own_name = "lab";
  CheckCall(sethostname(own_name.data(), own_name.size()), "naming the lab");
  std::ostringstream names;
  names << LabSwitch::AddressOf(LabSwitch::kOwnNumber) << ' ' << own_name << '\n';
  for (unsigned number = 1; number <= count; ++number) {
    names << LabSwitch::AddressOf(number) << ' ' << NameOfHost(number) << '\n';
  }
  names << std::ifstream("/etc/hosts").rdbuf();
  ReplaceFile("/etc/hosts", names.str(), kLabDir);
  // systemd-resolved would answer from the real file.
  std::ostringstream services;
  std::ifstream original("/etc/nsswitch.conf");
  for (std::string line; std::getline(original, line);) {
    if (!line.starts_with("hosts:")) services << line << '\n';
  }
  ReplaceFile("/etc/nsswitch.conf", services.str() + "hosts: files\n", kLabDir);
}

// The command must find this verbsctl, and no daemon from outside. Labs have the same host names
// and pids, so the temporary files that MPI names after those must be apart.
void PrepareEnvironment() {
  const fs::path bin = kLabDir / "bin", shell = bin / "lab-exec", temporary = kLabDir / "tmp";
  fs::create_directory(bin);
  fs::create_directory(temporary);
  fs::create_symlink(FindDaemon().parent_path() / "verbsctl", bin / "verbsctl");
  std::ofstream(shell) << "#!/bin/sh\nexec " << (bin / "verbsctl") << " lab exec \"$@\"\n";
  fs::permissions(shell, fs::perms{0755});
  const char* path = abi::Setting("PATH");
  setenv("PATH", absl::StrCat(bin.string(), ":", path != nullptr ? path : "/usr/bin:/bin").c_str(),
         1);
  setenv("VERBSD_RUNTIME_DIR", kLocalRuntimeDir.c_str(), 1);

  constexpr int kUnlessSet = 0;
  setenv("TMPDIR", temporary.c_str(), kUnlessSet);
  setenv("HYDRA_LAUNCHER", "rsh", kUnlessSet);
  for (const char* launcher :
       {"OMPI_MCA_plm_rsh_agent", "PRTE_MCA_plm_ssh_agent", "HYDRA_LAUNCHER_EXEC"}) {
    setenv(launcher, shell.c_str(), kUnlessSet);
  }
}

// A daemon has a session of its own, so that Ctrl-C does not stop it before the programs.
std::vector<Host> StartHosts(const Options& options) {
  std::vector<std::string> flags{"--netdev", "eth0"};
  for (const std::string& setting : options.settings) flags.insert(flags.end(), {"--set", setting});
  const DaemonLauncher launcher;
  const UniqueFd nothing(CheckCall(open("/dev/null", O_RDONLY | O_CLOEXEC), "opening /dev/null"));
  const LabSwitch lab_switch;
  const HostNamespaces home = HostNamespaces::Current();
  std::vector<Host> hosts;
  for (unsigned number = 1; number <= options.hosts; ++number) {
    const fs::path dir = kLabDir / NameOfHost(number);
    fs::create_directory(dir);
    HostNamespaces namespaces = HostNamespaces::Create(NameOfHost(number), dir);
    lab_switch.Plug(number);
    const UniqueFd log = DaemonLauncher::OpenLog(dir);
    const pid_t daemon = CheckCall(fork(), "starting a daemon");
    if (daemon == 0) {
      setsid();
      launcher.Execute(dir, flags, nothing, log);
    }
    hosts.push_back({dir, std::move(namespaces), daemon});
    home.Enter();
  }
  return hosts;
}

bool IsReady(const Host& host) {
  std::string state;
  std::getline(std::ifstream(host.dir / "sys/class/infiniband/roce_eth0/ports/1/state"), state);
  return state.ends_with("ACTIVE") && abi::Answers(abi::MakeDirName(host.dir.c_str()));
}

void AwaitHost(const Host& host) {
  using namespace std::chrono_literals;
  for (const Time deadline = Now() + 60s; !IsReady(host); std::this_thread::sleep_for(5ms)) {
    Supervisor::StopIfAsked();
    if (waitpid(host.daemon, nullptr, WNOHANG) == 0 && Now() < deadline) continue;
    throw std::runtime_error(
        absl::StrCat("the daemon of ", host.dir.filename().string(),
                     " would not start: ", DaemonLauncher::LastLogLine(host.dir)));
  }
}

int RunInLab(const Options& options, const Supervisor& supervisor) {
  NameHosts(options.hosts);
  const std::vector<Host> hosts = StartHosts(options);
  std::vector<fs::path> dirs;
  for (const Host& host : hosts) {
    AwaitHost(host);
    dirs.push_back(host.dir);
  }
  PrepareEnvironment();
  return RunTrial(options, dirs, supervisor);
}

fs::path FindHost(const std::string& word) {
  if (word.empty()) {
    throw config::UsageError("lab exec needs a host first, as in `lab exec 1 -- PROGRAM`");
  }
  if (!fs::exists(kLabDir)) {
    throw std::runtime_error(
        "this is not in a lab: start one with `verbsctl lab --hosts N -- CMD`, and use `lab exec` "
        "in CMD");
  }
  unsigned number = 1;
  for (; fs::exists(kLabDir / NameOfHost(number)); ++number) {
    if (word == absl::StrCat(number) || word == NameOfHost(number) ||
        word == LabSwitch::AddressOf(number)) {
      return kLabDir / NameOfHost(number);
    }
  }
  throw config::UsageError(
      absl::StrCat("the lab has no host '", word, "': its hosts are 1 to ", number - 1));
}

}  // namespace

int Lab(const Options& options) {
  if (EnclosingRun() != 0) LeaveEnclosingRun("a lab's daemons");
  const Supervisor supervisor;
  const pid_t lab = StartLab([&] { return RunInLab(options, supervisor); });
  const int status = supervisor.Await(lab);
  // Process 1 cannot die of a signal, and a shell's loop ends on Ctrl-C only if its command does.
  const bool was_interrupted = status == W_EXITCODE(128 + SIGINT, 0);
  return Supervisor::ExitLike(was_interrupted ? W_EXITCODE(0, SIGINT) : status);
}

// mpirun and its kin expect of a launcher what ssh does: to give the words to a shell.
int LabExec(const Options& options) {
  HostNamespaces(FindHost(options.host)).Enter();
  setenv("VERBSD_RUNTIME_DIR", kLocalRuntimeDir.c_str(), 1);
  if (std::string_view(options.program[-1]) == "--") return Run(options);

  std::string script = *options.program;
  for (char** word = options.program + 1; *word != nullptr; ++word) {
    absl::StrAppend(&script, " ", *word);
  }
  std::array<const char*, 4> shell{"/bin/sh", "-c", script.c_str(), nullptr};
  Options with_shell = options;
  with_shell.program = const_cast<char**>(shell.data());
  return RunUnderShim(with_shell, script.substr(0, script.find_first_of(" \t\n;&|<>")));
}

}  // namespace verbsd::verbsctl
