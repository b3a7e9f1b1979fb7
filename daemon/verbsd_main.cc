#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <csignal>
#include <iostream>
#include <vector>

#include "config/command_line.h"
#include "daemon/control/runtime_dir.h"
#include "daemon/daemon.h"
#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

// Must come before any thread starts, so that all of them inherit the mask.
UniqueFd CatchSignals() {
  (void)std::signal(SIGPIPE, SIG_IGN);
  sigset_t signals;
  sigemptyset(&signals);
  for (const int signal : {SIGHUP, SIGINT, SIGTERM}) sigaddset(&signals, signal);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
  return UniqueFd(CheckCall(signalfd(-1, &signals, SFD_CLOEXEC), "catching signals"));
}

void RaiseLimit(int resource) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(resource, &limit);
}

int Serve(const config::Settings& settings, std::span<const std::string_view> arguments) {
  SetLogThreshold(settings.log_level);
  RaiseLimit(RLIMIT_NOFILE);
  RaiseLimit(RLIMIT_MEMLOCK);
  umask(022);
  const UniqueFd signals = CatchSignals();

  const std::filesystem::path dir =
      std::filesystem::absolute(ChooseRuntimeDir(settings.is_private));
  MakeRuntimeDir(dir, settings.is_private);
  const UniqueFd lock = LockRuntimeDir(dir);
  if (!lock) {
    if (settings.is_private) return 0;  // Two runs raced to start one.
    throw std::runtime_error("another daemon serves " + dir.string() +
                             ": stop it, or set VERBSD_RUNTIME_DIR to run a second");
  }
  const auto read_again = [arguments] { return config::ParseCommandLine(arguments).settings; };
  WriteScope(dir, settings.is_private);
  std::make_unique<Daemon>(settings, read_again, dir, signals.get())->Run();
  return 0;
}

}  // namespace
}  // namespace verbsd::daemon

int main(int argc, char** argv) {
  using namespace verbsd;
  try {
    ReserveStandardStreams();
    const std::vector<std::string_view> arguments(argv + 1, argv + argc);
    const config::CommandLine line = config::ParseCommandLine(arguments);
    if (line.output.empty()) return daemon::Serve(line.settings, arguments);
    std::cout << line.output;
    return 0;
  } catch (const config::UsageError& mistake) {
    Log(Severity::kError, mistake.what(), "; see verbsd --help");
    return 2;
  } catch (const config::Error& mistake) {
    Log(Severity::kError, mistake.what());
    return 2;
  } catch (const std::exception& failure) {
    Log(Severity::kError, failure.what());
    return 1;
  }
}
