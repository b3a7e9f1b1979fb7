#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <iostream>
#include <vector>

#include "config/load.h"
#include "daemon/control/capacity.h"
#include "daemon/control/runtime_dir.h"
#include "daemon/daemon.h"
#include "datapath/os/log.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::daemon {
namespace {

void RaiseLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(resource, &limit);
}

// With fewer, a library would fail for a reason that it does not give.
void RequireDescriptors() {
  constexpr uint64_t kLeast = 64;
  const uint64_t limit = ResourceLimit(RLIMIT_NOFILE);
  if (limit >= kLeast) return;
  throw std::runtime_error(absl::StrCat("the limit on file descriptors (ulimit -n) is ", limit,
                                        ": raise it to at least ", kLeast));
}

// Returns VERBSD_RUNTIME_DIR, or the system's directory if it is writable, or else the user's own.
std::filesystem::path ChooseRuntimeDir(bool is_private) {
  if (is_private) return abi::PrivateRuntimeDir().data();
  std::filesystem::path system = abi::kSystemRuntimeDir;
  const bool writable = eaccess(system.c_str(), W_OK) == 0 ||
                        (errno == ENOENT && eaccess(system.parent_path().c_str(), W_OK) == 0);
  if (writable && abi::Setting("VERBSD_RUNTIME_DIR") == nullptr) return system;
  return abi::OwnRuntimeDir().data();
}

// Tells clients whether this daemon is the host's, or the private one of a network namespace.
void WriteScope(const std::filesystem::path& dir, bool is_private) {
  const std::filesystem::path path = dir / abi::kScopeName;
  const std::string scope(is_private ? abi::NetworkScope().data() : abi::kHostScope);
  const std::string doing = "writing " + path.string();
  const UniqueFd file(CheckCall(
      open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, 0644), doing));
  CheckCall(static_cast<int>(write(file.get(), scope.data(), scope.size())), doing);
}

int Serve(const config::Settings& settings, std::span<const std::string_view> arguments) {
  SetLogThreshold(settings.log_level);
  RaiseLimit(RLIMIT_NOFILE);
  RequireDescriptors();
  RaiseLimit(RLIMIT_MEMLOCK);
  umask(022);
  (void)std::signal(SIGPIPE, SIG_IGN);
  const UniqueFd signals = CatchSignals({SIGHUP, SIGINT, SIGTERM});

  const auto dir = std::filesystem::absolute(ChooseRuntimeDir(settings.is_private));
  const UniqueFd lock = LockRuntimeDir(dir, settings.is_private);
  if (!lock) {
    if (settings.is_private) return 0;  // Another `verbsctl run` started its daemon first.
    throw std::runtime_error("another daemon serves " + dir.string() +
                             ": stop it, or set VERBSD_RUNTIME_DIR to run a second");
  }
  StartLogRotation(dir);
  const auto read_again = [arguments] { return config::ParseCommandLine(arguments).settings; };
  WriteScope(dir, settings.is_private);
  std::make_unique<Daemon>(settings, read_again, dir, signals.get())->Run();
  return 0;
}

}  // namespace
}  // namespace verbsd::daemon

int main(int argc, char** argv) {
  using namespace verbsd;
  // In the bundle, the kernel has named the process after the dynamic loader.
  prctl(PR_SET_NAME, "verbsd");
  try {
    ReserveStandardStreams();
    // A file that reaches the limit on size must fail its write, and not end the daemon.
    (void)std::signal(SIGXFSZ, SIG_IGN);
    const std::vector<std::string_view> arguments(argv + 1, argv + argc);
    const config::CommandLine line = config::ParseCommandLine(arguments);
    if (line.output.empty()) return daemon::Serve(line.settings, arguments);
    std::cout << line.output;
    return 0;
  } catch (const config::UsageError& error) {
    Log(Severity::kError, error.what(), "; see verbsd --help");
    return 2;
  } catch (const config::Error& error) {
    Log(Severity::kError, error.what());
    return 2;
  } catch (const std::exception& failure) {
    Log(Severity::kError, daemon::ExplainFailure(failure));
    return 1;
  }
}
