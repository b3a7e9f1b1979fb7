#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <ranges>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "config/values.h"
#include "config/version.h"
#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/hidden_variables.h"
#include "datapath/os/posix.h"

namespace verbsd::verbsctl {
namespace {

// Accepts decimal, or hexadecimal after 0x.
uint32_t ParsePositive(const std::string& text) {
  uint32_t number = 0;
  const bool valid =
      text.starts_with("0x") ? absl::SimpleHexAtoi(text, &number) : absl::SimpleAtoi(text, &number);
  if (!valid || number == 0) throw config::BadValue("takes a number from 1, not '" + text + "'");
  return number;
}

// A number with no unit is in seconds.
Duration ParseDuration(const std::string& text) {
  const bool has_no_unit = !text.empty() && absl::ascii_isdigit(text.back());
  return config::ParseTime(has_no_unit ? text + "s" : text, std::chrono::milliseconds(10));
}

std::string ParseKind(const std::string& text) {
  static constexpr std::array kKinds{"qp", "cq", "mr", "cm_id"};
  return kKinds[config::ParseChoice(text, kKinds)];
}

// CLI11 leaves the '=' of -w=FILE in the value.
std::string ParseOutput(const std::string& text) { return text.substr(text.starts_with('=')); }

// Adds an option or a positional argument, whose text `parse` converts for `field`.
template <typename Parse = std::identity>
CLI::Option* AddValue(CLI::App* command, const std::string& name, const char* syntax,
                      const char* help, auto& field, Parse parse = {}) {
  const auto store = [name, &field, parse](const std::string& text) {
    config::WithFlagName(name, [&] { field = parse(text); });
  };
  return command->add_option_function<std::string>(name, store, help)->type_name(syntax);
}

void DeclareRun(CLI::App* run, Options& options, char** argv_end) {
  run->add_option("--device", options.visible_devices, "Show the program only this device")
      ->type_name("NAME")
      ->allow_extra_args(false);
  run->add_flag("--private", options.is_private, "Use a private daemon even if the host has one");
  run->add_option("--name", options.names, "Have the private daemon rename roce_lo, or DEVICE")
      ->type_name("[DEVICE=]NAME")
      ->allow_extra_args(false);
  run->add_flag("--share-pages", options.share_pages, "Move MRs to pages that the daemon maps too");
  CLI::Option* program = run->positionals_at_end()->add_option("PROGRAM");
  program->description("The command line to run")->expected(1, -1)->allow_extra_args()->required();
  // CLI11 splits a value such as "[a,b]", so the program gets the original words of argv instead.
  run->callback([=, &options] {
    options.program = argv_end - std::ranges::count(run->parse_order(), program);
  });
}

using Commands = std::map<std::string, int (*)(const Options&)>;

Commands DeclareCommands(CLI::App& app, Options& options, char** argv_end) {
  Commands commands;
  const auto add = [&](const char* name, Commands::mapped_type function, const char* help) {
    commands[name] = function;
    return app.add_subcommand(name, help);
  };
  CLI::App* run = add("run", Run,
                      "Run a program with verbsd's RDMA devices. If the host has no daemon,\n"
                      "start a private one that reaches only this host and exits when unused.");
  CLI::App* status = add("status", Status, "Show the daemon's devices, workers and limits.");
  CLI::App* res = add("res", Res, "List the objects that programs hold.");
  CLI::App* counters = add("counters", Counters, "Show each device's and port's counters.");
  CLI::App* top = add("top", Top, "Show rates and worker load as they change.");
  CLI::App* capture = add("capture", Capture, "Write a device's packets as pcapng, for Wireshark.");
  CLI::App* debug = add("debug", Debug, "Trace the packets, states and completions of QPs.");
  CLI::App* doctor = add("doctor", Doctor, "Check the set-up, and name remedies.");

  DeclareRun(run, options, argv_end);
  AddValue(res, "KIND", "", "qp, cq, mr or cm_id", options.kind, ParseKind);
  AddValue(counters, "DEVICE", "", "Only this device", options.device);
  counters->add_flag("--nonzero", options.nonzero, "Omit the counters that are zero");
  AddValue(top, "--interval", "TIME", "Default: 1s", options.interval, ParseDuration);
  AddValue(top, "--count", "N", "Stop after N intervals", options.count, ParsePositive);
  AddValue(capture, "DEVICE", "", "The device to capture", options.device)->required();
  AddValue(capture, "-w", "FILE", "Default: standard output", options.output, ParseOutput);
  AddValue(capture, "--snaplen", "BYTES", "Truncate packets", options.snap_length, ParsePositive);
  for (CLI::App* command : {res, debug}) {
    AddValue(command, "--device", "NAME", "Only this device", options.device);
  }
  for (CLI::App* command : {res, capture, debug}) {
    AddValue(command, "--pid", "PID", "Only this process", options.pid, ParsePositive);
  }
  for (CLI::App* command : {capture, debug}) {
    AddValue(command, "--qp", "QPN", "Only this QP", options.qp, ParsePositive);
    AddValue(command, "--count", "N", "Stop after N records", options.count, ParsePositive);
    AddValue(command, "--duration", "TIME", "Stop after TIME", options.duration, ParseDuration);
  }
  for (CLI::App* command : {status, res, counters, top, doctor}) {
    command->add_flag("--json", options.json, "Print JSON");
  }
  return commands;
}

int Dispatch(int argc, char** argv) {
  CLI::App app("Runs programs on verbsd, and shows what it is doing.", "verbsctl");
  app.set_help_flag();
  app.set_help_all_flag("-h,--help", "Print this help message and exit");
  app.set_version_flag("--version", config::VersionLine("verbsctl"));
  app.require_subcommand(0, 1)->option_defaults()->take_last();
  Options options;
  const Commands commands = DeclareCommands(app, options, argv + argc);
  // These come after the commands, which would otherwise inherit them.
  app.allow_extras()->footer(
      "Root and the daemon's own user see every program. Others see their own.\n"
      "VERBSD_RUNTIME_DIR says which daemon to use.");
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help_or_version) {
    return app.exit(help_or_version);
  } catch (const CLI::ParseError& error) {
    throw config::UsageError(error.what());
  }
  if (const std::vector<std::string> unknown = app.remaining(); !unknown.empty()) {
    const auto names = std::views::keys(commands);
    throw config::UsageError("unknown command '" + unknown.front() + "': the nearest is " +
                             config::Nearest(unknown.front(), {names.begin(), names.end()}));
  }
  if (app.get_subcommands().empty()) throw config::UsageError("name a command");
  return commands.at(app.get_subcommands().front()->get_name())(options);
}

}  // namespace
}  // namespace verbsd::verbsctl

int main(int argc, char** argv) {
  try {
    verbsd::ReserveStandardStreams();
    verbsd::verbsctl::RevealLoaderVariables();
    return verbsd::verbsctl::Dispatch(argc, argv);
  } catch (const verbsd::config::UsageError& error) {
    std::cerr << "verbsctl: " << error.what() << "; see verbsctl --help\n";
    return 2;
  } catch (const std::exception& failure) {
    std::cerr << "verbsctl: " << failure.what() << "\n";
    return 1;
  }
}
