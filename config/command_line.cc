#include "config/command_line.h"

#include <unistd.h>

#include <algorithm>

#include <absl/strings/str_cat.h>

#include "config/values.h"

namespace verbsd::config {
namespace {

// Those that are not in OptionsOf.
constexpr std::array kOwnFlags{"--config",    "--check-config", "--netdev", "--link",
                               "--dpdk-port", "--name",         "--set",    "--socket-group",
                               "--private",   "--help",         "--version"};
constexpr std::array kBareFlags{"--private", "--adaptive-moderation", "--help", "--version"};

struct Flag {
  std::string name;
  std::string value;
};
using Flags = std::vector<Flag>;

Flags Split(std::span<const std::string_view> arguments) {
  std::vector<std::string> known(kOwnFlags.begin(), kOwnFlags.end());
  Settings any;
  for (const Option& option : OptionsOf(any)) {
    if (!option.flag.empty()) known.push_back(option.flag);
  }

  Flags flags;
  for (auto next = arguments.begin(); next != arguments.end(); ++next) {
    const std::string word(*next == "-h" ? "--help" : *next);
    const std::string name = word.substr(0, word.find('='));
    if (std::ranges::count(known, name) == 0) {
      throw UsageError(
          absl::StrCat("unknown argument '", name, "': the nearest is ", Nearest(name, known)));
    }
    if (name != word) {
      flags.push_back({name, word.substr(name.size() + 1)});
    } else if (std::ranges::count(kBareFlags, name) != 0) {
      flags.push_back({name, "on"});
    } else if (++next != arguments.end()) {
      flags.push_back({name, std::string(*next)});
    } else {
      throw UsageError(name + " needs a value");
    }
  }
  return flags;
}

const std::string* Last(const Flags& flags, const char* name) {
  const auto found = std::ranges::find(flags.rbegin(), flags.rend(), name, &Flag::name);
  return found != flags.rend() ? &found->value : nullptr;
}

Settings ReadFile(const Flags& flags, const std::string& default_file) {
  for (const char* flag : {"--check-config", "--config"}) {
    if (const std::string* path = Last(flags, flag)) return LoadFile(*path);
  }
  if (Last(flags, "--netdev") || Last(flags, "--private")) return {};
  if (access(default_file.c_str(), F_OK) == 0 || errno != ENOENT) return LoadFile(default_file);
  throw UsageError("name an interface to serve with --netdev, or write " + default_file);
}

// The flags come in two rounds, interfaces first, so that their order matters only for --dpdk-port.

void ApplyInterface(Settings& settings, const Flag& flag) {
  if (flag.name == "--private") settings.is_private = ParseSwitch(flag.value);
  if (flag.name == "--netdev") {
    for (const Transport transport : {Transport::kRoce, Transport::kIwarp}) {
      settings.devices.push_back(
          {.netdev = ParseInterfaceName(flag.value), .transport = transport});
    }
  }
  if (flag.name != "--dpdk-port") return;
  if (settings.devices.empty()) throw BadValue("follows the --netdev that it is for");
  for (DeviceSettings& device : settings.devices) {
    if (device.netdev != settings.devices.back().netdev) continue;
    device.link = LinkKind::kDpdk;
    device.dpdk_port = flag.value;
  }
}

void Rename(Settings& settings, const std::string& value) {
  const size_t equals = value.find('=');
  const std::string name = ParseDeviceName(value.substr(equals + 1));
  const std::string old = equals != value.npos ? value.substr(0, equals) : "";
  if (settings.is_private) {
    settings.private_names[old.empty() ? "roce_lo" : old] = name;
    return;
  }
  std::vector<std::string> names;
  for (DeviceSettings& device : settings.devices) {
    if (old.empty() || device.name == old) {
      device.name = name;
      return;
    }
    names.push_back(device.name);
  }
  throw BadValue(absl::StrCat("finds no device '", old, "': the nearest is ", Nearest(old, names)));
}

void SetKey(Settings& settings, const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == assignment.npos) throw BadValue("takes KEY=VALUE");
  const std::string key = assignment.substr(0, equals);
  const std::vector<Option> options = OptionsOf(settings);
  const auto option = std::ranges::find(options, key, &Option::key);
  if (option == options.end()) throw BadValue("has an " + ExplainUnknownKey(key, options));
  try {
    option->set(assignment.substr(equals + 1));
  } catch (const BadValue& mistake) {
    throw BadValue(key + " " + mistake.what());
  }
}

void ApplySetting(Settings& settings, const Flag& flag) {
  if (flag.name == "--name") return Rename(settings, flag.value);
  if (flag.name == "--set") return SetKey(settings, flag.value);
  if (flag.name == "--socket-group") settings.socket_group = flag.value;
  if (flag.name == "--link") {
    const auto link = LinkKind(ParseChoice(flag.value, kLinkNames));
    for (DeviceSettings& device : settings.devices) {
      if (device.dpdk_port.empty()) device.link = link;
    }
  }
  for (const Option& option : OptionsOf(settings)) {
    if (option.flag == flag.name) option.set(flag.value + (flag.name.ends_with("-ms") ? "ms" : ""));
  }
}

void Apply(Settings& settings, const Flags& flags, void (*apply)(Settings&, const Flag&)) {
  for (const Flag& flag : flags) {
    try {
      apply(settings, flag);
    } catch (const BadValue& mistake) {
      throw UsageError(flag.name + " " + mistake.what());
    }
  }
}

void CheckDevices(std::span<const DeviceSettings> devices) {
  for (size_t count = 1; count <= devices.size(); ++count) {
    try {
      CheckLastDevice(devices.first(count));
    } catch (const BadValue& mistake) {
      throw UsageError("--netdev " + devices[count - 1].netdev + " " + mistake.what());
    }
  }
}

}  // namespace

CommandLine ParseCommandLine(std::span<const std::string_view> arguments,
                             const std::string& default_file) {
  using enum CommandLine::Action;
  const Flags flags = Split(arguments);
  if (Last(flags, "--help")) return {.action = kHelp};
  if (Last(flags, "--version")) return {.action = kVersion};

  Settings settings = ReadFile(flags, default_file);
  if (Last(flags, "--netdev")) settings.devices.clear();
  Apply(settings, flags, ApplyInterface);
  if (settings.is_private && !settings.devices.empty()) {
    throw UsageError("--private serves every interface, so it takes no --netdev or [[device]]");
  }
  if (!settings.is_private && settings.devices.empty()) {
    throw Error(settings.file + ": there is no [[device]], and no --netdev was given");
  }
  Apply(settings, flags, ApplySetting);
  CheckDevices(settings.devices);
  return {Last(flags, "--check-config") ? kCheck : kServe, std::move(settings)};
}

std::string_view Usage() {
  return R"(Usage: verbsd [--netdev IF]... [OPTION]...

Serves the RDMA devices roce_IF and iwarp_IF on each interface. Programs reach them through
`verbsctl run`. With no --netdev it reads /etc/verbsd/verbsd.toml. Flags override the file.

  --config FILE          read this file
  --check-config FILE    print the settings that it gives, or its first mistake, and exit
  --set KEY=VALUE        any key outside [[device]], as in limits.per_user.qps=1000
  --name [DEVICE=]NAME   call that device, or the first, something else, such as rxe0
  --link KIND            af_packet, af_xdp, socket, dpdk, or none to reach only this host.
                         auto (default) is socket
  --dpdk-port PORT       a PCI address or vdev string for DPDK to own, with the --netdev
                         before it as its TAP. Implies the link dpdk for that interface
  --packet-buffers N     for each worker (default: as many as the links need)
  --workers N            datapath threads (default 1)
  --poll CONTEXT         adaptive (default), interrupt, or busy for a core each
  --adaptive-moderation  hold completion events back while that raises throughput
  --metrics [ADDR:]PORT  serve /metrics for Prometheus, on loopback if there is no ADDR
  --log-level LEVEL      error, warning, info (default) or debug
  --socket-group GROUP   serve only this group's members (default: anyone)
  --private              be the daemon that `verbsctl run` starts when there is none
  --version, --help

  --roce-ecn on|off            ask for ECN marks and heed CNPs (default on)
  --roce-bulk-leg on|off       resend only what is lost, with verbsd peers (default on)
  --iwarp-mpa-revision N       the highest to speak: 1 or 2 (default)
  --iwarp-crc on|off           ask for CRCs (default on)
  --iwarp-markers on|off       ask to be sent markers (default off)
  --iwarp-peer-to-peer on|off  let the accepting end send first (default on)
  --iwarp-extensions on|off    atomics and immediate data, from RFC 7306 (default on)
  --iwarp-receive-wait-ms N    how long a SEND waits for a receive (default 1000)
  --iwarp-timeout-ms N         how long a peer has to connect or close (default 30000)

VERBSD_RUNTIME_DIR says where the daemon meets its clients. The default is /run/verbsd, or a
folder of the user's own if that cannot be written.
)";
}

}  // namespace verbsd::config
