#include "config/options.h"

#include <algorithm>

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>

#include "config/values.h"

namespace verbsd::config {
namespace {

using namespace std::chrono_literals;
using Text = const std::string&;

constexpr unsigned kMaxWorkers = 32;
constexpr unsigned kMaxPacketBuffers = 65536;

std::string Quoted(Text text) { return absl::StrCat("\"", absl::Utf8SafeCEscape(text), "\""); }

template <typename Enum>
Option Choice(Text key, Text flag, Enum& field, std::span<const char* const> names) {
  return {key, flag, [&field, names](Text text) { field = Enum(ParseChoice(text, names)); },
          [&field, names] { return Quoted(names[static_cast<size_t>(field)]); }};
}

Option LogLevel(Text key, Text flag, int& field) {
  return {key, flag, [&field](Text text) { field = kLogLevels[ParseChoice(text, kLogLevelNames)]; },
          [&field] { return Quoted(LogLevelName(field)); }};
}

Option Switch(Text key, Text flag, bool& field) {
  return {key, flag, [&field](Text text) { field = ParseSwitch(text); },
          [&field] { return field ? "true" : "false"; }};
}

Option Number(Text key, Text flag, unsigned& field, unsigned least, unsigned most) {
  return {key, flag,
          [=, &field](Text text) { field = static_cast<unsigned>(ParseNumber(text, least, most)); },
          [&field] { return absl::StrCat(field); }};
}

Option Time(Text key, Text flag, std::chrono::milliseconds& field,
            std::chrono::milliseconds least) {
  return {key, flag, [=, &field](Text text) { field = ParseTime(text, least); },
          [&field] { return Quoted(FormatTime(field)); }};
}

Option Endpoint(Text key, Text flag, std::string& field) {
  return {key, flag, [&field](Text text) { field = ParseEndpoint(text); },
          [&field] { return Quoted(field.empty() ? "off" : field); }};
}

Option Limit(Text key, uint64_t& field, bool is_size) {
  return {key, "",
          [=, &field](Text text) {
            if (absl::EqualsIgnoreCase(text, "unlimited")) {
              field = kUnlimited;
            } else {
              field = is_size ? ParseSize(text) : ParseNumber(text, 0, kUnlimited);
            }
          },
          [=, &field] {
            if (field == kUnlimited) return Quoted("unlimited");
            return is_size ? Quoted(FormatSize(field)) : absl::StrCat(field);
          }};
}

void AddLimits(std::vector<Option>& options, Text section, Amounts& limits) {
  for (size_t i = 0; i < limits.size(); ++i) {
    options.push_back(Limit(section + "." + kResources[i].name, limits[i], kResources[i].in_bytes));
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
      Number("workers.count", "--workers", settings.workers, 1, kMaxWorkers),
      Choice("workers.poll", "--poll", settings.poll_context, kPollNames),
      Number("workers.packet_buffers", "--packet-buffers", settings.packet_buffers, 0,
             kMaxPacketBuffers),
      Switch("workers.adaptive_moderation", "--adaptive-moderation", settings.adaptive_moderation),
      LogLevel("logging.level", "--log-level", settings.log_level),
      Endpoint("metrics.listen", "--metrics", settings.metrics.listen),
      Time("metrics.lifespan", "", settings.metrics.lifespan, 10ms),
      Switch("roce.ecn", "--roce-ecn", settings.roce.ecn),
      Switch("roce.bulk_leg", "--roce-bulk-leg", settings.roce.bulk_leg),
      Number("iwarp.mpa_revision", "--iwarp-mpa-revision", iwarp.mpa_revision, 1, 2),
      Switch("iwarp.crc", "--iwarp-crc", iwarp.crc),
      Switch("iwarp.markers", "--iwarp-markers", iwarp.markers),
      Switch("iwarp.peer_to_peer", "--iwarp-peer-to-peer", iwarp.peer_to_peer),
      Switch("iwarp.extensions", "--iwarp-extensions", iwarp.extensions),
      Time("iwarp.receive_wait", "--iwarp-receive-wait-ms", iwarp.receive_wait, 0ms),
      Time("iwarp.timeout", "--iwarp-timeout-ms", iwarp.timeout, 1ms),
  };
  AddLimits(options, "limits.per_user", settings.limits.per_user);
  AddLimits(options, "limits.overall", settings.limits.overall);
  return options;
}

// A key is either misspelt, or right and in the wrong section.
std::string ExplainUnknownKey(Text key, const std::vector<Option>& options) {
  std::vector<std::string> all, beside, elsewhere;
  for (const Option& option : options) {
    all.push_back(option.key);
    if (Section(option.key) == Section(key)) beside.push_back(option.key);
    if (absl::EqualsIgnoreCase(Leaf(option.key), Leaf(key))) elsewhere.push_back(option.key);
  }
  if (beside.empty()) beside = all;
  const std::string nearest = Nearest(key, elsewhere.empty() ? beside : elsewhere);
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
    absl::StrAppend(&text, Leaf(option.key), " = ", option.show(), "\n");
  }
  return text;
}

std::vector<std::string> Reload(Settings& running, Settings wanted) {
  running.log_level = wanted.log_level;
  running.limits = wanted.limits;

  std::vector<std::string> left;
  if (DescribeDevices(running) != DescribeDevices(wanted)) left.emplace_back("[[device]]");
  const std::vector<Option> have = OptionsOf(running), want = OptionsOf(wanted);
  for (size_t i = 0; i < have.size(); ++i) {
    if (have[i].show() != want[i].show()) left.push_back(have[i].key);
  }
  return left;
}

}  // namespace verbsd::config
