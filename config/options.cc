#include "config/options.h"

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace verbsd::config {
namespace {

using namespace std::chrono_literals;
using Text = const std::string&;

constexpr unsigned kMaxWorkers = 32;
constexpr unsigned kMaxPacketBuffers = 65536;

std::string Quoted(Text text) { return absl::StrCat("\"", absl::Utf8SafeCEscape(text), "\""); }

template <typename Enum>
Value Choice(Enum& field, std::span<const char* const> names) {
  return {absl::StrJoin(names, "|"),
          [&field, names](Text text) { field = Enum(ParseChoice(text, names)); },
          [&field, names] { return Quoted(names[static_cast<size_t>(field)]); }};
}

Value LogLevel(int& field) {
  return {absl::StrJoin(kLogLevelNames, "|"),
          [&field](Text text) { field = kLogLevels[ParseChoice(text, kLogLevelNames)]; },
          [&field] { return Quoted(LogLevelName(field)); }};
}

Value Switch(bool& field, const char* syntax = "on|off") {
  return {syntax, [&field](Text text) { field = ParseSwitch(text); },
          [&field] { return field ? "true" : "false"; }};
}

Value Number(unsigned& field, unsigned min, unsigned max) {
  return {"N",
          [=, &field](Text text) { field = static_cast<unsigned>(ParseNumber(text, min, max)); },
          [&field] { return absl::StrCat(field); }};
}

Value Time(std::chrono::milliseconds& field, std::chrono::milliseconds min) {
  return {"N", [=, &field](Text text) { field = ParseTime(text, min); },
          [&field] { return Quoted(FormatTime(field)); }};
}

Value Endpoint(std::string& field) {
  return {"[ADDR:]PORT", [&field](Text text) { field = ParseEndpoint(text); },
          [&field] { return Quoted(field.empty() ? "off" : field); }};
}

Value Limit(uint64_t& field, const ResourceInfo& resource) {
  const auto set = [&](Text text) {
    if (absl::EqualsIgnoreCase(text, "unlimited")) {
      field = kUnlimited;
    } else if (absl::EqualsIgnoreCase(text, "auto") && resource.per_user == kAutoLimit) {
      field = kAutoLimit;
    } else {
      field = resource.in_bytes ? ParseSize(text) : ParseNumber(text, 0, kUnlimited);
      if (field == kAutoLimit) field = kUnlimited;
    }
  };
  return {"N", set, [&] {
            if (field >= kAutoLimit) return Quoted(field == kAutoLimit ? "auto" : "unlimited");
            return resource.in_bytes ? Quoted(FormatSize(field)) : absl::StrCat(field);
          }};
}

void AddLimits(std::vector<Option>& options, Text prefix, Amounts& max) {
  for (size_t i = 0; i < max.size(); ++i) {
    options.push_back({prefix + kResources[i].name, "", "", Limit(max[i], kResources[i])});
  }
}

std::string Section(Text key) { return key.substr(0, key.rfind('.')); }
std::string Leaf(Text key) { return key.substr(key.rfind('.') + 1); }

std::string DescribeDevices(const Settings& settings) {
  std::string text;
  for (const DeviceSettings& device : settings.devices) {
    absl::StrAppend(&text, "[[device]]\nname = ", Quoted(device.name),
                    "\nnetdev = ", Quoted(device.netdev),
                    "\ntransport = ", Quoted(NameOf(device.transport)),
                    "\nlink = ", Quoted(NameOf(device.link)),
                    device.dpdk_port.empty() ? "" : "\nport = " + Quoted(device.dpdk_port), "\n\n");
  }
  return text;
}

}  // namespace

std::vector<Option> OptionsOf(Settings& settings) {
  IwarpSettings& iwarp = settings.iwarp;
  std::vector<Option> options{
      {"workers.count", "--workers", "Datapath threads", Number(settings.workers, 1, kMaxWorkers)},
      {"workers.poll", "--poll", "How workers wait. busy takes a core for each",
       Choice(settings.poll_context, kPollNames)},
      {"workers.packet_buffers", "--packet-buffers", "Per worker. 0 is what the links need",
       Number(settings.packet_buffers, 0, kMaxPacketBuffers)},
      {"workers.adaptive_moderation", "--adaptive-moderation", "Delay CQ events for throughput",
       Switch(settings.adaptive_moderation, "")},
      {"logging.level", "--log-level", "The least severity to log", LogLevel(settings.log_level)},
      {"metrics.listen", "--metrics", "Serve Prometheus, on loopback if there is no ADDR",
       Endpoint(settings.metrics.listen)},
      {"metrics.lifespan", "", "", Time(settings.metrics.lifespan, 10ms)},
      {"roce.ecn", "--roce-ecn", "Use ECN, and slow down on a CNP", Switch(settings.roce.ecn)},
      {"roce.bulk_leg", "--roce-bulk-leg", "With verbsd peers, retransmit only what is lost",
       Switch(settings.roce.bulk_leg)},
      {"roce.max_mtu", "--roce-max-mtu", "The largest RDMA MTU that a port may have",
       Number(settings.roce.max_mtu, 256, 4096)},
      {"iwarp.mpa_revision", "--iwarp-mpa-revision", "The highest MPA revision to use: 1 or 2",
       Number(iwarp.mpa_revision, 1, 2)},
      {"iwarp.crc", "--iwarp-crc", "Request MPA CRCs", Switch(iwarp.crc)},
      {"iwarp.markers", "--iwarp-markers", "Request MPA markers", Switch(iwarp.markers)},
      {"iwarp.peer_to_peer", "--iwarp-peer-to-peer", "Let the accepting end send first",
       Switch(iwarp.peer_to_peer)},
      {"iwarp.extensions", "--iwarp-extensions", "Atomics and immediate data (RFC 7306)",
       Switch(iwarp.extensions)},
      {"iwarp.port_mapper", "--iwarp-port-mapper", "Ask and answer port mappers (UDP 3935)",
       Switch(iwarp.port_mapper)},
      {"iwarp.receive_wait", "--iwarp-receive-wait-ms", "How long a SEND waits for a receive WR",
       Time(iwarp.receive_wait, 0ms)},
      {"iwarp.timeout", "--iwarp-timeout-ms", "How long a peer has to connect or close",
       Time(iwarp.timeout, 1ms)},
  };
  AddLimits(options, "limits.per_user.", settings.limits.per_user);
  AddLimits(options, "limits.overall.", settings.limits.overall);
  return options;
}

// An unknown key is either misspelt or in the wrong section.
std::string ExplainUnknownKey(Text key, const std::vector<Option>& options) {
  std::vector<std::string> all, same_section, same_name;
  for (const Option& option : options) {
    all.push_back(option.key);
    if (Section(option.key) == Section(key)) same_section.push_back(option.key);
    if (absl::EqualsIgnoreCase(Leaf(option.key), Leaf(key))) same_name.push_back(option.key);
  }
  if (same_section.empty()) same_section = all;
  const std::string nearest = Nearest(key, same_name.empty() ? same_section : same_name);
  return absl::StrCat("unknown key '", key, "': the nearest is '", Leaf(nearest), "' in [",
                      Section(nearest), "]");
}

void CheckLastDevice(std::span<const DeviceSettings> devices) {
  const DeviceSettings& device = devices.back();
  if (device.link == LinkKind::kDpdk && device.dpdk_port.empty()) {
    throw BadValue("has link dpdk, which needs a port: a PCI address or a vdev string");
  }
  if (device.link != LinkKind::kDpdk && !device.dpdk_port.empty()) {
    throw BadValue("has a port, which only link dpdk takes");
  }
  for (const DeviceSettings& other : devices.first(devices.size() - 1)) {
    const bool same_netdev = other.netdev == device.netdev;
    if (same_netdev && other.transport == device.transport) throw BadValue("is given twice");
    if (other.name == device.name) throw BadValue("has the name of another: " + device.name);
    if (same_netdev != (other.dpdk_port == device.dpdk_port) &&
        !(other.dpdk_port + device.dpdk_port).empty()) {
      throw BadValue("must share both its port and its netdev with " + other.name + ", or neither");
    }
  }
}

std::string Describe(Settings settings) {
  std::string text = DescribeDevices(settings);
  std::string section;
  for (const Option& option : OptionsOf(settings)) {
    if (section != Section(option.key)) {
      absl::StrAppend(&text, section.empty() ? "[" : "\n[", Section(option.key), "]\n");
      section = Section(option.key);
    }
    absl::StrAppend(&text, Leaf(option.key), " = ", option.value.show(), "\n");
  }
  return text;
}

std::vector<std::string> Reload(Settings& running, Settings wanted) {
  running.log_level = wanted.log_level;
  running.limits = wanted.limits;

  std::vector<std::string> differing;
  if (DescribeDevices(running) != DescribeDevices(wanted)) differing.emplace_back("[[device]]");
  const std::vector<Option> have = OptionsOf(running), want = OptionsOf(wanted);
  for (size_t i = 0; i < have.size(); ++i) {
    if (have[i].value.show() != want[i].value.show()) differing.push_back(have[i].key);
  }
  return differing;
}

}  // namespace verbsd::config
