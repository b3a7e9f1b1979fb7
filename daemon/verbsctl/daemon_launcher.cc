#include "daemon/verbsctl/daemon_launcher.h"

#include <sys/wait.h>

#include <fstream>

#include <absl/time/time.h>

#include "daemon/verbsctl/installation.h"
#include "datapath/os/log_file.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::verbsctl {
namespace {

// LD_LIBRARY_PATH is meant for the program, and may lead to another DPDK, as it does for SPDK. The
// daemon keeps it only if its own libraries cannot be found otherwise.
bool NeedsLibraryPath(const std::filesystem::path& program) {
  if (abi::Setting("LD_LIBRARY_PATH") == nullptr) return false;
  const pid_t child = CheckCall(fork(), "starting a daemon");
  if (child == 0) {
    closefrom(STDIN_FILENO);
    execle(program.c_str(), "verbsd", "--version", nullptr, std::array<char*, 1>{}.data());
    _exit(1);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return status != 0;
}

}  // namespace

DaemonLauncher::DaemonLauncher()
    : program_(FindDaemon()), needs_library_path_(NeedsLibraryPath(program_)) {}

UniqueFd DaemonLauncher::OpenLog(const std::filesystem::path& runtime_dir) {
  const std::string path = runtime_dir / kLogFileName;
  return UniqueFd(CheckCall(OpenLogFile(path), "opening " + path));
}

// An empty log stays, since it may belong to another run's daemon that has yet to take the lock.
void DaemonLauncher::RotateLog(const std::filesystem::path& runtime_dir) {
  RotateLogFile(runtime_dir / kLogFileName, 1);
}

std::string DaemonLauncher::LastLogLine(const std::filesystem::path& runtime_dir) {
  std::ifstream file(runtime_dir / kLogFileName);
  std::string last;
  for (std::string line; std::getline(file, line);) last = line;
  // A line from the dynamic loader has no time.
  const size_t space = last.find(' ');
  absl::Time time;
  const bool has_time = absl::ParseTime(absl::RFC3339_full, last.substr(0, space), &time, nullptr);
  return has_time ? last.substr(space + 1) : last;
}

void DaemonLauncher::Execute(const std::filesystem::path& runtime_dir,
                             const std::vector<std::string>& flags, const UniqueFd& input,
                             const UniqueFd& log) const {
  std::vector<const char*> words{"verbsd"};
  for (const std::string& flag : flags) words.push_back(flag.c_str());
  words.push_back(nullptr);
  dup2(log.get(), STDERR_FILENO);
  dup2(log.get(), STDOUT_FILENO);
  dup2(input.get(), STDIN_FILENO);
  closefrom(STDERR_FILENO + 1);
  // If the program is a systemd service, the last two variables are meant for it alone.
  for (const char* name : {"LD_AUDIT", "LD_PRELOAD", "NOTIFY_SOCKET", "WATCHDOG_USEC"}) {
    unsetenv(name);
  }
  if (!needs_library_path_) unsetenv("LD_LIBRARY_PATH");
  setenv("VERBSD_RUNTIME_DIR", runtime_dir.c_str(), 1);
  setenv(kLogFileVariable, "1", 1);
  if (chdir("/") == 0) execv(program_.c_str(), const_cast<char**>(words.data()));
  std::perror(program_.c_str());
  _exit(1);
}

}  // namespace verbsd::verbsctl
