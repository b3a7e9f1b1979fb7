#include <CLI/CLI.hpp>
#include <algorithm>
#include <deque>
#include <iostream>
#include <ranges>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include "config/values.h"
#include "config/version.h"
#include "daemon/fault/spec_parser.h"
#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/hidden_variables.h"
#include "datapath/os/posix.h"
#include "verbs_shim/abi/testing.h"

namespace verbsd::verbsctl {
namespace {

constexpr uint64_t kMaxHosts = 64;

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

std::string CheckFaultSpec(const std::string& text) {
  daemon::ParseFaultSpec(text);
  return text;
}

// Adds an option that may be repeated, and calls `store` for each value.
void AddValues(CLI::App* command, const std::string& name, const char* syntax, const char* help,
               auto store) {
  const auto store_all = [name, store](const std::vector<std::string>& values) {
    for (const std::string& value : values) config::WithFlagName(name, [&] { store(value); });
  };
  command->add_option_function<std::vector<std::string>>(name, store_all, help)
      ->type_name(syntax)
      ->allow_extra_args(false)
      ->take_all();
}

// Declares the program, and the options that test it.
void DeclareTrial(CLI::App* command, Options& options, char** argv_end) {
  AddValues(command, "--fault", "SPEC", "Inject a fault, such as drop=5%,seed=7 or delay=2ms",
            [&](const std::string& text) { options.faults.push_back(CheckFaultSpec(text)); });
  CLI::Option* check =
      command->add_flag("--check", options.check, "Fail if the program misuses the verbs");
  AddValues(command, "--ignore", "KIND", "Have --check pass over findings of this kind",
            [&](const std::string& text) {
              for (const absl::string_view kind : absl::StrSplit(text, ',')) {
                options.ignored_findings |=
                    1U << config::ParseChoice(std::string(kind), abi::kFindingNames);
              }
            });
  command->get_option("--ignore")->needs(check);
  command->add_flag("--require-traffic", options.require_traffic,
                    "Fail if no RDMA work request completes");
  CLI::Option* program = command->positionals_at_end()->add_option("PROGRAM");
  program->description("The command line to run")->expected(1, -1)->allow_extra_args()->required();
  // CLI11 splits a value such as "[a,b]", so the program gets the original words of argv instead.
  command->callback([=, &options] {
    options.program = argv_end - std::ranges::count(command->parse_order(), program);
  });
}

void DeclareRun(CLI::App* run, Options& options, char** argv_end) {
  run->add_option("--device", options.visible_devices, "Show the program only this device")
      ->type_name("NAME")
      ->allow_extra_args(false);
  run->add_flag("--share-pages", options.share_pages, "Move MRs to pages that the daemon maps too");
  DeclareTrial(run, options, argv_end);
}

void DeclarePrivateDaemon(CLI::App* run, Options& options) {
  run->add_flag("--private", options.is_private, "Use a private daemon even if the host has one");
  run->add_option("--name", options.names, "Have the private daemon rename roce_lo, or DEVICE")
      ->type_name("[DEVICE=]NAME")
      ->allow_extra_args(false);
  AddValue(run, "--log-level", "LEVEL", "Have the private daemon log at this level",
           options.log_level);
}

void DeclareDoctor(CLI::App* doctor, Options& options) {
  AddValue(doctor, "--since", "TIME", "Judge this much of the past, up to 1h. Default: 5m",
           options.since, ParseDuration);
  CLI::Option* peer =
      AddValue(doctor, "--peer", "ADDRESS", "Also try the path to this host", options.peer);
  AddValue(doctor, "--port", "PORT", "The TCP port of an iWARP listener there", options.port,
           [](const std::string& text) {
             return static_cast<uint16_t>(config::ParseNumber(text, 1, UINT16_MAX));
           })
      ->needs(peer);
}

using Commands = std::map<std::string, int (*)(const Options&)>;

// A command of two words is declared as one, so that neither word can be taken for a program.
void DeclareTestCommands(auto add, Options& options, char** argv_end) {
  CLI::App* add_fault =
      add("fault add", AddFault, "Inject a fault into a running daemon, and print its number.");
  AddValue(add_fault, "SPEC", "", "Such as drop=5%,seed=7: see verbsctl(1)", options.faults,
           [](const std::string& text) { return std::vector{CheckFaultSpec(text)}; })
      ->required();
  add("fault list", ListFaults, "List the injected faults.")
      ->add_flag("--json", options.json, "Print JSON");
  CLI::App* clear = add("fault clear", ClearFaults, "Remove all of your injected faults.");
  AddValue(clear, "ID", "", "Only this fault", options.fault_id, ParsePositive);

  CLI::App* lab = add("lab", Lab,
                      "Run a program with hosts at hand, which need no root. Host I has\neth0 at "
                      "192.0.2.I, and a daemon.");
  AddValue(lab, "--hosts", "N", "The number of hosts", options.hosts, [](const std::string& text) {
    return static_cast<unsigned>(config::ParseNumber(text, 1, kMaxHosts));
  })->required();
  AddValues(lab, "--set", "KEY=VALUE", "Change a setting of the daemons",
            [&](const std::string& text) { options.settings.push_back(text); });
  DeclareTrial(lab, options, argv_end);
  DeclareRun(add("lab exec", LabExec,
                 "Within a lab, run a program on host I under the shim:\n`lab exec I [OPTIONS] -- "
                 "PROGRAM`. With no `--`, a shell gets the words, as with ssh."),
             options, argv_end);
}

// Returns the words for CLI11, last first. It joins a command of two words, and takes the host of
// `lab exec`, after which there may be options again.
std::vector<std::string> PrepareWords(std::span<char*> argv, Options& options) {
  std::deque<std::string> words(argv.begin() + 1, argv.end());
  const bool has_second = words.size() > 1 && !words[1].starts_with('-');
  if (has_second && (words[0] == "fault" || (words[0] == "lab" && words[1] == "exec"))) {
    words[1] = words[0] + " " + words[1];
    words.pop_front();
  }
  if (words.size() > 1 && words[0] == "lab exec" && !words[1].starts_with('-')) {
    options.host = words[1];
    words.erase(words.begin() + 1);
  }
  if (!words.empty() && words[0] == "fault") {
    if (words.back() != "--help" && words.back() != "-h") {
      throw config::UsageError("fault needs add, list or clear");
    }
    words.pop_front();
  }
  return {words.rbegin(), words.rend()};
}

Commands DeclareCommands(CLI::App& app, Options& options, char** argv_end) {
  Commands commands;
  const auto add = [&](const char* name, Commands::mapped_type function, const char* help) {
    commands[name] = function;
    return app.add_subcommand("", help)->name(name);
  };
  CLI::App* run = add("run", Run,
                      "Run a program with verbsd's RDMA devices. If the host has no daemon,\n"
                      "start a private one that reaches only this host and exits when unused.");
  CLI::App* status = add("status", Status, "Show the daemon's devices, workers and limits.");
  CLI::App* res = add("res", Res, "List the objects that programs hold.");
  CLI::App* counters = add("counters", Counters, "Show each device's and port's counters.");
  CLI::App* top = add("top", Top, "Show rates, worker load and the busiest QPs as they change.");
  CLI::App* capture = add("capture", Capture, "Write a device's packets as pcapng, for Wireshark.");
  CLI::App* debug = add("debug", Debug, "Trace the packets, states and completions of QPs.");
  CLI::App* doctor =
      add("doctor", Doctor, "Explain recent trouble, check the set-up, and name remedies.");

  DeclareTestCommands(add, options, argv_end);
  DeclarePrivateDaemon(run, options);
  DeclareRun(run, options, argv_end);
  AddValue(res, "KIND", "", "qp, cq, mr or cm_id", options.kind, ParseKind);
  AddValue(counters, "DEVICE", "", "Only this device", options.device);
  counters->add_flag("--nonzero", options.nonzero, "Omit the counters that are zero");
  AddValue(top, "--interval", "TIME", "Default: 1s", options.interval, ParseDuration);
  AddValue(top, "--count", "N", "Stop after N intervals", options.count, ParsePositive);
  AddValue(capture, "DEVICE", "", "The device to capture", options.device)->required();
  AddValue(capture, "-w", "FILE", "Default: standard output", options.output, ParseOutput);
  AddValue(capture, "--snaplen", "BYTES", "Truncate packets", options.snap_length, ParsePositive);
  DeclareDoctor(doctor, options);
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
    app.parse(PrepareWords({argv, static_cast<size_t>(argc)}, options));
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
