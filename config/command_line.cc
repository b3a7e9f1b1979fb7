#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "config/load.h"
#include "config/version.h"

namespace verbsd::config {
namespace {

void AddNetdev(Settings& settings, const std::string& netdev) {
  for (const Transport transport : {Transport::kRoce, Transport::kIwarp}) {
    settings.devices.push_back({.netdev = ParseInterfaceName(netdev), .transport = transport});
  }
}

void SetDpdkPort(Settings& settings, const std::string& port) {
  if (settings.devices.empty()) throw BadValue("follows the --netdev that it is for");
  for (DeviceSettings& device : settings.devices) {
    if (device.netdev != settings.devices.back().netdev) continue;
    device.link = LinkKind::kDpdk;
    device.dpdk_port = port;
  }
}

void SetLink(Settings& settings, const std::string& name) {
  const auto link = LinkKind(ParseChoice(name, kLinkNames));
  for (DeviceSettings& device : settings.devices) {
    if (device.dpdk_port.empty()) device.link = link;
  }
}

void RenameDevice(Settings& settings, const std::string& value) {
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
  WithFlagName("--set " + key, [&] { option->value.set(assignment.substr(equals + 1)); });
}

// Flags override the config file, but they also say which file to read. So parsing only queues an
// action for each flag, and the actions run after the file is loaded.
class FlagParser {
 public:
  FlagParser() {
    app_.footer(
        "With no --netdev, verbsd reads /etc/verbsd/verbsd.toml. Flags override the file.\n"
        "VERBSD_RUNTIME_DIR names the runtime directory, which holds the control socket.");
    app_.allow_extras()->set_version_flag("--version", VersionLine("verbsd"));
    app_.option_defaults()->take_last();
    app_.add_option("--config", path_, "Read this file")->type_name("FILE");
    app_.add_option("--check-config", path_, "Print its settings, or its first error, and exit")
        ->type_name("FILE");
    Add(device_actions_, "--netdev", "IF", "An interface to serve. May repeat", AddNetdev);
    Add(device_actions_, "--dpdk-port", "PORT",
        "A PCI address or vdev string for DPDK to own.\nThe --netdev before it names its TAP",
        SetDpdkPort);
    Add(device_actions_, "--private", "", "Be the private daemon that `verbsctl run` starts",
        [](Settings& settings, auto& text) { settings.is_private = ParseSwitch(text); });
    Add(other_actions_, "--link", absl::StrJoin(kLinkNames, "|"),
        "auto, the default, is socket. none reaches only this host", SetLink);
    Add(other_actions_, "--name", "[DEVICE=]NAME", "Rename DEVICE, or the first", RenameDevice);
    Add(other_actions_, "--socket-group", "GROUP", "Serve only this group (default: anyone)",
        [](Settings& settings, auto& group) { settings.socket_group = group; });
    Add(other_actions_, "--set", "KEY=VALUE", "Set any key outside [[device]]", SetKey);
    for (const Option& option : options_) {
      if (option.flag.empty()) continue;
      const std::string unit = option.flag.ends_with("-ms") ? "ms" : "";
      Add(other_actions_, option.flag, option.value.syntax,
          absl::StrCat(option.description, "\nDefault: ", option.key, " = ", option.value.show()),
          [&option, unit](Settings&, auto& text) { option.value.set(text + unit); });
    }
  }

  CommandLine Parse(std::span<const std::string_view> arguments, const std::string& default_file) {
    try {
      app_.parse(std::vector<std::string>(arguments.rbegin(), arguments.rend()));
    } catch (const CLI::Success& help_or_version) {
      std::ostringstream output;
      app_.exit(help_or_version, output);
      return {.output = output.str()};
    } catch (const CLI::ParseError& error) {
      throw UsageError(error.what());
    }
    if (!app_.remaining().empty()) {
      const std::string name = app_.remaining()[0].substr(0, app_.remaining()[0].find('='));
      std::vector<std::string> flags;
      for (const CLI::Option* option : app_.get_options()) flags.push_back(option->get_name());
      throw UsageError("unknown argument '" + name + "': the nearest is " + Nearest(name, flags));
    }

    settings_ = ReadFile(default_file);
    if (Has("--netdev")) settings_.devices.clear();
    for (const auto& action : device_actions_) action();
    if (settings_.is_private && !settings_.devices.empty()) {
      throw UsageError("--private serves every interface, so it takes no --netdev or [[device]]");
    }
    if (!settings_.is_private && settings_.devices.empty()) {
      throw Error(settings_.file + ": there is no [[device]], and no --netdev was given");
    }
    for (const auto& action : other_actions_) action();
    for (size_t i = 0; i < settings_.devices.size(); ++i) {
      WithFlagName("--netdev " + settings_.devices[i].netdev,
                   [&] { CheckLastDevice(std::span(settings_.devices).first(i + 1)); });
    }
    return {settings_, Has("--check-config") ? Describe(settings_) : ""};
  }

 private:
  using Actions = std::vector<std::function<void()>>;

  // If `syntax` is empty, the flag needs no value and `apply` gets "true".
  void Add(Actions& actions, const std::string& flag, const std::string& syntax,
           const std::string& help,
           const std::function<void(Settings&, const std::string&)>& apply) {
    CLI::Option* option = syntax.empty() ? app_.add_flag(flag) : app_.add_option(flag);
    option->type_name(syntax)->description(help)->trigger_on_parse();
    option->each([this, &actions, flag, apply](const std::string& text) {
      actions.emplace_back([=, this] { WithFlagName(flag, [&] { apply(settings_, text); }); });
    });
  }

  bool Has(const char* flag) const { return app_.count(flag) != 0; }

  Settings ReadFile(const std::string& default_file) const {
    if (Has("--check-config") || Has("--config")) return LoadFile(path_);
    if (Has("--netdev") || Has("--private")) return {};
    if (access(default_file.c_str(), F_OK) == 0 || errno != ENOENT) return LoadFile(default_file);
    throw UsageError("name an interface to serve with --netdev, or write " + default_file);
  }

  CLI::App app_{"Serves the RDMA devices roce_IF and iwarp_IF on each interface IF.", "verbsd"};
  std::string path_;  // CLI11 assigns in the order of declaration, so --check-config wins.
  Settings settings_;
  const std::vector<Option> options_ = OptionsOf(settings_);
  // The devices are made first, so that --link and --name may come before --netdev.
  Actions device_actions_;
  Actions other_actions_;
};

}  // namespace

CommandLine ParseCommandLine(std::span<const std::string_view> arguments,
                             const std::string& default_file) {
  return FlagParser().Parse(arguments, default_file);
}

}  // namespace verbsd::config
