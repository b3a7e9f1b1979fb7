#include <fcntl.h>
#include <poll.h>
#include <toml++/toml.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include "config/load.h"

namespace verbsd::config {
namespace {

// A reload runs on the control thread, so these bound the time and the stack that a file can take.
constexpr size_t kMaxFileSize = 1 << 20;
constexpr size_t kMaxTables = 8192;
constexpr size_t kMaxDeviceSections = 1024;
constexpr size_t kMaxTextSize = 1024;  // Of a key or a value.
constexpr std::chrono::seconds kMaxReadTime{2};

constexpr std::array kDeviceKeys{"netdev", "port", "link", "transport", "name"};
constexpr std::array kTransportChoices{"roce", "iwarp", "both"};

// toml++ says only what it expected. This guesses the cause, and returns a remedy or nothing.
std::string SyntaxHint(const std::string& line, const std::string& message) {
  const std::string code(absl::StripAsciiWhitespace(line.substr(0, line.find('#'))));
  const auto has = [&](std::initializer_list<const char*> marks) {
    return std::ranges::any_of(marks, [&](auto mark) { return absl::StrContains(code, mark); });
  };
  if (absl::StrContains(absl::AsciiStrToLower(message), "utf-8")) return "save the file as UTF-8";
  if (has({"\u201c", "\u201d", "\u201e", "\u2018", "\u2019"})) return "use straight quotes";
  if (has({"\u00a0", "\u200b", "\u202f", "\ufeff"})) return "the line has an invisible character";
  if (code.starts_with(';') || code.starts_with("//")) return "a comment starts with #";
  if (code.empty() || code.starts_with('[') || absl::StrContains(message, "redefine")) return "";
  if (!has({"="})) return "a setting is written key = value";
  if (!has({"\"", "'"})) return "all but whole numbers, true and false go in quotes";
  return "";
}

// toml++ recurses once for each part of a dotted key, with no limit, and searches its tables one by
// one. Each such table takes a dot or a bracket. A '#' after a line's last quote hides no TOML.
void CheckTableCount(const std::string& path, const std::string& text) {
  size_t number = 0, tables = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const absl::string_view code = line.substr(0, line.find('#', line.find_last_of("\"'") + 1));
    tables += std::ranges::count_if(code, [](char c) { return c == '.' || c == '['; });
    if (tables <= kMaxTables) continue;
    throw Error(absl::StrCat(path, ":", number, ": too many sections or dotted keys: a file may ",
                             "have ", kMaxTables, " dots and opening brackets"));
  }
}

// The file may be a pipe, whose writer may never come or never finish.
std::string ReadText(const std::string& path) {
  using namespace std::chrono;
  const auto fail = [&](const auto&... why) { throw Error(absl::StrCat(path, ": ", why...)); };
  pollfd file{.fd = open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC), .events = POLLIN};
  if (file.fd < 0) fail(std::strerror(errno));
  const absl::Cleanup close_file = [&] { close(file.fd); };

  const auto deadline = steady_clock::now() + kMaxReadTime;
  std::string text;
  for (std::array<char, 1 << 16> block; text.size() < kMaxFileSize;) {
    const int64_t left = ceil<milliseconds>(deadline - steady_clock::now()).count();
    if (poll(&file, 1, static_cast<int>(std::max<int64_t>(left, 0))) == 0) {
      fail("it is a pipe or a device, and did not end within ", kMaxReadTime.count(), " s");
    }
    const ssize_t size = read(file.fd, block.data(), block.size());
    if (size == 0) return text;
    if (size < 0 && errno != EAGAIN) fail(std::strerror(errno));
    if (size > 0) text.append(block.data(), size);
  }
  throw Error(path + ": that is too large for a config file, which must be under 1 MiB");
}

class Loader {
 public:
  explicit Loader(const std::string& path) : settings_{.file = path} {}

  Settings Load(const std::string& text) {
    toml::table root;
    try {
      root = toml::parse(text);
    } catch (const toml::parse_error& error) {
      const std::vector<std::string> lines = absl::StrSplit(text, '\n');
      const size_t line = std::clamp<size_t>(error.source().begin.line, 1, lines.size());
      const std::string hint = SyntaxHint(lines[line - 1], error.what());
      Fail(error, hint.empty() ? error.what() : absl::StrCat(hint, " (", error.what(), ")"));
    }
    for (const auto& [key, node] : root) Read(std::string(key), node);
    return settings_;
  }

 private:
  [[noreturn]] void Fail(const auto& where, const auto&... why) const {
    throw Error(absl::StrCat(settings_.file, ":", where.source().begin.line, ": ", why...));
  }

  void CheckSize(const toml::node& node, const std::string& what, const std::string& text) const {
    if (text.size() > kMaxTextSize) Fail(node, what, " is longer than ", kMaxTextSize, " bytes");
  }

  // Integers and booleans are accepted with or without quotes.
  void Set(const std::string& key, const toml::node& node, auto set) const {
    if (node.is_string()) CheckSize(node, "the value of " + key, node.as_string()->get());
    try {
      if (node.is_string()) return set(node.as_string()->get());
      if (node.is_integer()) return set(absl::StrCat(node.as_integer()->get()));
      if (node.is_boolean()) return set(node.as_boolean()->get() ? "true" : "false");
    } catch (const BadValue& error) {
      Fail(node, key, " ", error.what());
    }
    Fail(node, key, " takes one value: text in quotes, a whole number, true or false");
  }

  void Read(const std::string& key, const toml::node& node) {
    CheckSize(node, "the key", key);
    if (key == "device") return ReadDevices(node);
    const auto option = std::ranges::find(options_, key, &Option::key);
    if (option != options_.end()) return Set(key, node, option->value.set);
    if (std::ranges::count(kDeviceKeys, key.substr(key.rfind('.') + 1)) != 0) {
      Fail(node, "unknown key '", key, "': it belongs in a [[device]]");
    }
    if (node.is_value() || (node.is_array() && !node.is_array_of_tables())) {
      Fail(node, ExplainUnknownKey(key, options_));
    }
    const auto within = [&](const Option& one) { return one.key.starts_with(key + "."); };
    if (!node.is_table() || std::ranges::none_of(options_, within)) {
      std::vector<std::string> sections{"[device]"};
      for (const Option& one : options_) sections.push_back(one.key.substr(0, one.key.rfind('.')));
      Fail(node, "unknown section '", key, "': the nearest is [", Nearest(key, sections), "]");
    }
    for (const auto& [name, child] : *node.as_table()) Read(key + "." + std::string(name), child);
  }

  void ReadDevices(const toml::node& node) {
    if (node.is_table()) return ReadDevice(*node.as_table());
    if (!node.is_array_of_tables()) Fail(node, "a device is a section: [[device]], then its keys");
    const toml::array& tables = *node.as_array();
    if (tables.size() > kMaxDeviceSections) {
      Fail(tables[kMaxDeviceSections], "a file may have ", kMaxDeviceSections, " of [[device]]");
    }
    for (const toml::node& table : tables) ReadDevice(*table.as_table());
  }

  void ReadDevice(const toml::table& table) {
    std::string netdev, port, name;
    std::optional<LinkKind> link;
    std::vector<Transport> transports{Transport::kRoce, Transport::kIwarp};
    for (const auto& [toml_key, node] : table) {
      const std::string key(toml_key);
      CheckSize(node, "the key", key);
      if (std::ranges::count(kDeviceKeys, key) == 0) FailDeviceKey(key, node);
      Set(key, node, [&](const std::string& text) {
        if (key == "netdev") netdev = ParseInterfaceName(text);
        if (key == "port") port = text;
        if (key == "name") name = ParseDeviceName(text);
        if (key == "link") link = LinkKind(ParseChoice(text, kLinkNames));
        if (key != "transport") return;
        const size_t choice = ParseChoice(text, kTransportChoices);
        if (choice < transports.size()) transports = {Transport(choice)};
      });
    }
    if (netdev.empty() && port.empty()) Fail(table, "a [[device]] needs a netdev or a port");
    if (netdev.empty()) netdev = TapNetdevFor(port);

    for (const Transport transport : transports) {
      DeviceSettings& device = settings_.devices.emplace_back(
          DeviceSettings{.netdev = netdev,
                         .link = link.value_or(port.empty() ? LinkKind::kAuto : LinkKind::kDpdk),
                         .transport = transport,
                         .dpdk_port = port});
      if (!name.empty() && transport == transports.front()) device.name = name;
      try {
        CheckLastDevice(settings_.devices);
      } catch (const BadValue& error) {
        Fail(table, "the ", NameOf(transport), " device on ", netdev, " ", error.what());
      }
    }
  }

  // A key whose section heading is still commented out lands in the device above it.
  [[noreturn]] void FailDeviceKey(const std::string& key, const toml::node& node) const {
    const auto same = [&](const Option& option) { return option.key.ends_with("." + key); };
    const bool is_misplaced = std::ranges::any_of(options_, same);
    if (is_misplaced) Fail(node, ExplainUnknownKey("device." + key, options_));
    Fail(node, "unknown key 'device.", key, "': the nearest is '",
         Nearest(key, {kDeviceKeys.begin(), kDeviceKeys.end()}), "'");
  }

  std::string TapNetdevFor(const std::string& port) {
    const auto known = std::ranges::find(settings_.devices, port, &DeviceSettings::dpdk_port);
    return known != settings_.devices.end() ? known->netdev : absl::StrCat("dpdk", unnamed_taps_++);
  }

  Settings settings_;
  std::vector<Option> options_ = OptionsOf(settings_);
  unsigned unnamed_taps_ = 0;
};

}  // namespace

Settings ParseFile(const std::string& path, std::string text) {
  if (absl::StrContains(text, '\0')) {
    throw Error(path + ": the file is UTF-16, or not text at all: save it as UTF-8");
  }
  absl::StrReplaceAll({{"\r\n", "\n"}, {"\r", "\n"}}, &text);
  CheckTableCount(path, text);
  return Loader(path).Load(text);
}

Settings LoadFile(const std::string& path) { return ParseFile(path, ReadText(path)); }

}  // namespace verbsd::config
