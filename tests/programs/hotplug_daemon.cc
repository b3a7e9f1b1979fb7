// A daemon whose devices come and go. It takes verbsd's options. At each SIGHUP it removes the
// configured devices that have a file of their name in `removed/` of its runtime directory, and
// adds the others if they are missing.

#include <sys/signalfd.h>

#include <csignal>
#include <fstream>

#include "config/load.h"
#include "daemon/control/runtime_dir.h"
#include "daemon/daemon.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::daemon {
namespace {

void Hotplug(DeviceTable& table, const config::Settings& settings,
             const std::filesystem::path& dir) {
  const std::vector<NetdevInfo> netdevs = Netlink().Netdevs();
  for (const config::DeviceSettings& wanted : settings.devices) {
    const auto found = std::ranges::find(table.all(), wanted.name, &Device::name);
    const bool remove = std::filesystem::exists(dir / "removed" / wanted.name);
    if (remove && found != table.all().end()) {
      table.Remove(**found);
    } else if (!remove && found == table.all().end()) {
      table.Add(*std::ranges::find(netdevs, wanted.netdev, &NetdevInfo::name), wanted);
    }
  }
}

void Serve(const config::Settings& settings) {
  (void)std::signal(SIGPIPE, SIG_IGN);
  sigset_t caught;
  sigemptyset(&caught);
  for (const int signal : {SIGHUP, SIGTERM}) sigaddset(&caught, signal);
  pthread_sigmask(SIG_BLOCK, &caught, nullptr);
  const UniqueFd signals(signalfd(-1, &caught, 0));

  const std::filesystem::path dir = abi::OwnRuntimeDir().data();
  const UniqueFd lock = LockRuntimeDir(dir, false);
  std::ofstream(dir / abi::kScopeName) << abi::kHostScope;
  std::unique_ptr<Daemon> daemon;
  const auto on_sighup = [&] {
    Hotplug(daemon->devices(), settings, dir);
    return settings;
  };
  daemon = std::make_unique<Daemon>(settings, on_sighup, dir, signals.get());
  daemon->Run();
}

}  // namespace

}  // namespace verbsd::daemon

int main(int argc, char** argv) try {
  const std::vector<std::string_view> arguments(argv + 1, argv + argc);
  verbsd::daemon::Serve(verbsd::config::ParseCommandLine(arguments).settings);
  return 0;
} catch (const std::exception& failure) {
  (void)std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
