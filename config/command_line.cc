#include "config/command_line.h"

#include <algorithm>
#include <initializer_list>
#include <optional>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace verbsd::config {
namespace {

constexpr unsigned kMaxWorkers = 32;
constexpr unsigned kMaxPacketBuffers = 65536;

// `names` is in the order of the enumeration.
template <typename Enum>
Enum ParseChoice(const std::string& flag, const std::string& value,
                 std::initializer_list<const char*> names) {
  const auto* found = std::ranges::find_if(
      names, [&](const char* name) { return absl::EqualsIgnoreCase(name, value); });
  if (found != names.end()) return static_cast<Enum>(found - names.begin());
  throw UsageError(
      absl::StrCat(flag, " does not take '", value, "': choose from ", absl::StrJoin(names, ", ")));
}

unsigned ParseNumber(const std::string& flag, const std::string& value, unsigned least,
                     unsigned most) {
  unsigned number = 0;
  if (absl::SimpleAtoi(value, &number) && number >= least && number <= most) return number;
  throw UsageError(absl::StrCat(flag, " takes a number from ", least, " to ", most));
}

void SetIwarp(IwarpSettings& iwarp, const std::string& flag, const std::string& value) {
  const auto on = [&] { return ParseChoice<bool>(flag, value, {"off", "on"}); };
  const auto time = [&](unsigned least) {
    return std::chrono::milliseconds(ParseNumber(flag, value, least, 3'600'000));
  };
  if (flag == "--iwarp-mpa-revision") {
    iwarp.mpa_revision = ParseNumber(flag, value, 1, 2);
  } else if (flag == "--iwarp-crc") {
    iwarp.crc = on();
  } else if (flag == "--iwarp-markers") {
    iwarp.markers = on();
  } else if (flag == "--iwarp-peer-to-peer") {
    iwarp.peer_to_peer = on();
  } else if (flag == "--iwarp-extensions") {
    iwarp.extensions = on();
  } else if (flag == "--iwarp-receive-wait-ms") {
    iwarp.receive_wait = time(0);
  } else if (flag == "--iwarp-timeout-ms") {
    iwarp.timeout = time(1);
  } else {
    throw UsageError(absl::StrCat("unknown argument '", flag, "'"));
  }
}

void AddDevice(Settings& settings, const std::string& netdev) {
  if (std::ranges::count(settings.devices, netdev, &DeviceSettings::netdev) != 0) {
    throw UsageError(absl::StrCat("--netdev ", netdev, " is given twice"));
  }
  for (const Transport transport : {Transport::kRoce, Transport::kIwarp}) {
    settings.devices.push_back({.netdev = netdev, .transport = transport});
  }
}

void SetDpdkPort(Settings& settings, const std::string& port) {
  if (settings.devices.empty()) throw UsageError("--dpdk-port follows the --netdev that it is for");
  for (DeviceSettings& device : settings.devices) {
    if (device.netdev == settings.devices.back().netdev) device.dpdk_port = port;
  }
}

void SetLink(DeviceSettings& device, LinkKind link) {
  device.link = device.dpdk_port.empty() ? link : LinkKind::kDpdk;
  if (device.link == LinkKind::kDpdk && device.dpdk_port.empty()) {
    throw UsageError(absl::StrCat("link dpdk needs a port: put --dpdk-port PCI-ADDRESS or VDEV ",
                                  "after --netdev ", device.netdev));
  }
}

}  // namespace

CommandLine ParseCommandLine(std::span<const std::string_view> arguments) {
  Settings settings;
  LinkKind link = LinkKind::kAuto;
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string_view word = *next++;
    const std::string flag(word.substr(0, word.find('=')));
    const auto value = [&] {
      if (flag.size() < word.size()) return std::string(word.substr(flag.size() + 1));
      if (next == arguments.end()) throw UsageError(absl::StrCat(flag, " needs a value"));
      return std::string(*next++);
    };

    if (word == "--help" || word == "-h") return {.action = CommandLine::Action::kHelp};
    if (word == "--version") return {.action = CommandLine::Action::kVersion};
    if (word == "--private") {
      settings.is_private = true;
    } else if (word == "--adaptive-moderation") {
      settings.adaptive_moderation = true;
    } else if (flag == "--netdev") {
      AddDevice(settings, value());
    } else if (flag == "--link") {
      link = ParseChoice<LinkKind>(flag, value(),
                                   {"auto", "af_packet", "af_xdp", "dpdk", "socket", "none"});
    } else if (flag == "--dpdk-port") {
      SetDpdkPort(settings, value());
    } else if (flag == "--packet-buffers") {
      settings.packet_buffers = ParseNumber(flag, value(), 1, kMaxPacketBuffers);
    } else if (flag == "--workers") {
      settings.workers = ParseNumber(flag, value(), 1, kMaxWorkers);
    } else if (flag.starts_with("--iwarp-")) {
      SetIwarp(settings.iwarp, flag, value());
    } else if (flag == "--poll") {
      settings.poll_context =
          ParseChoice<PollContext>(flag, value(), {"busy", "interrupt", "adaptive"});
    } else if (flag == "--log-level") {
      settings.log_level =
          ParseChoice<LogLevel>(flag, value(), {"error", "warning", "info", "debug"});
    } else {
      throw UsageError(absl::StrCat("unknown argument '", std::string(word), "'"));
    }
  }

  if (settings.is_private && !settings.devices.empty()) {
    throw UsageError("--private serves every interface, so it takes no --netdev");
  }
  if (!settings.is_private && settings.devices.empty()) {
    throw UsageError("name an interface to serve with --netdev");
  }
  for (DeviceSettings& device : settings.devices) SetLink(device, link);
  return {.settings = std::move(settings)};
}

std::string_view Usage() {
  return R"(Usage: verbsd --netdev IF [--netdev IF]... [OPTION]...

Serves the RDMA devices roce_IF and iwarp_IF on each interface. Programs reach them through
`verbsctl run`.

  --link KIND            af_packet, af_xdp, socket, dpdk, or none to reach only this host.
                         auto (default) is af_packet, or socket without CAP_NET_RAW
  --dpdk-port PORT       a PCI address or vdev string for DPDK to own, with the --netdev
                         before it as its TAP. Implies the link dpdk for that interface
  --packet-buffers N     for each worker (default: as many as the links need)
  --workers N            datapath threads (default 1)
  --poll CONTEXT         adaptive (default), interrupt, or busy for a core each
  --adaptive-moderation  hold completion events back while that raises throughput
  --log-level LEVEL      error, warning, info (default) or debug
  --private              be the daemon that `verbsctl run` starts when there is none
  --version, --help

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
