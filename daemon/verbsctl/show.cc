#include <iostream>
#include <thread>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>

#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/connection.h"

// The commands that print tables.
namespace verbsd::verbsctl {
namespace {

using abi::Topic;

std::string FormatCell(const std::string& column, const Json& value) {
  if (value.is_null()) return "unlimited";
  if (value.is_boolean()) return value ? "yes" : "no";
  if (value.is_number_float()) return absl::StrFormat("%.2f", value.get<double>());
  if (column.ends_with("qpn")) return absl::StrFormat("0x%x", value.get<uint32_t>());
  if (!value.is_string()) return value.dump();
  std::string text = value;
  std::ranges::replace_if(text, absl::ascii_iscntrl, '?');
  return text.empty() ? "-" : text;
}

// Turns {"a": {...}, "b": {...}} into rows, with "a" and "b" in a first column.
Json RowsOf(const Json& objects, const char* column) {
  Json rows = Json::array();
  for (const auto& [name, fields] : objects.items()) {
    rows.emplace_back(Json{{column, name}}).update(fields);
  }
  return rows;
}

// The rows must have the same keys, which become the headings. Nested values are omitted.
void PrintTable(const Json& rows) {
  if (rows.empty()) return;
  std::vector<std::string> lines(rows.size() + 1);
  for (const auto& [column, first] : rows.front().items()) {
    if (first.is_structured()) continue;
    std::vector<std::string> cells{
        absl::AsciiStrToUpper(absl::StrReplaceAll(column, {{"_", "-"}}))};
    for (const Json& row : rows) cells.push_back(FormatCell(column, row[column]));
    const auto width = static_cast<int>(std::ranges::max(cells, {}, &std::string::size).size());
    for (size_t i = 0; i < lines.size(); ++i) {
      absl::StrAppendFormat(&lines[i], "%*s  ", first.is_string() ? -width : width, cells[i]);
    }
  }
  for (const std::string& line : lines) {
    std::cout << absl::StripTrailingAsciiWhitespace(line) << '\n';
  }
}

void PrintOutline(const Json& object, int indent = 0) {
  constexpr int kValueColumn = 40;
  for (const auto& [name, value] : object.items()) {
    const std::string label = std::string(indent, ' ') + FormatCell("", name);
    if (value.is_object()) {
      std::cout << label << '\n';
      PrintOutline(value, indent + 2);
    } else {
      std::cout << absl::StrFormat("%-*s %s\n", kValueColumn - 1, label, FormatCell(name, value));
    }
  }
}

int PrintJson(const Json& json) {
  std::cout << json.dump(2) << '\n';
  return EXIT_SUCCESS;
}

void PrintSection(const Json& rows) {
  if (!rows.empty()) std::cout << '\n';
  PrintTable(rows);
}

// Adds up the port counters whose names start with `prefix`.
double SumCounters(const Json& counters, std::string_view prefix) {
  double sum = 0;
  for (const auto& [name, value] : counters["ports"]["1"].items()) {
    if (name.starts_with(prefix)) sum += value.get<double>();
  }
  return sum;
}

Json Rates(const Json& before, const Json& after, double seconds) {
  Json rates{{"devices", Json::array()}, {"workers", Json::array()}};
  for (const auto& device : before["counters"].items()) {
    if (!after["counters"].contains(device.key())) continue;
    const auto rate = [&](std::string_view prefix) {
      const double total = SumCounters(after["counters"][device.key()], prefix);
      return (total - SumCounters(device.value(), prefix)) / seconds;
    };
    const auto rounded = [&](std::string_view prefix) { return std::llround(rate(prefix)); };
    rates["devices"].push_back(
        {{"device", device.key()},
         {"tx_mbit/s", rate("sent_bytes") * 8e-6},
         {"rx_mbit/s", rate("rcvd_bytes") * 8e-6},
         {"tx_pkts/s", rounded("sent_pkts")},
         {"rx_pkts/s", rounded("rcvd_pkts")},
         {"resent/s", rounded("retransmitted_pkts") + rounded("tcp_retrans_segs")},
         {"drops/s", rounded("drop_")},
         {"errors/s", rounded("req_cqe_error") + rounded("resp_cqe_error")}});
  }
  for (const Json& worker : after["status"]["workers"]) {
    const Json& earlier = before["status"]["workers"][worker["worker"].get<size_t>()];
    const auto rate = [&](const char* figure) {
      return (worker[figure].get<double>() - earlier[figure].get<double>()) / seconds;
    };
    rates["workers"].push_back({{"worker", worker["worker"]},
                                {"contexts", worker["contexts"]},
                                {"busy_percent", 100 * rate("busy_seconds")},
                                {"bursts/s", std::llround(rate("bursts"))},
                                {"sleeps/s", std::llround(rate("sleeps"))}});
  }
  return rates;
}

}  // namespace

int Status(const Options& options) {
  const Json status = FetchReport(Topic::kOverview)["status"];
  if (options.json) return PrintJson(status);

  Json summary, gids, awaited;
  for (const auto& [name, value] : status.items()) {
    if (!value.is_structured()) summary[name] = value;
  }
  for (const auto& [name, device] : status["devices"].items()) {
    for (const auto& [index, address] : device["gids"].items()) {
      gids.push_back({{"device", name}, {"gid", index}, {"address", address}});
    }
  }
  for (const auto& [name, netdev] : status["awaited"].items()) {
    awaited.push_back({{"device", name}, {"waiting_for", netdev}});
  }
  PrintOutline(summary);
  for (const Json& rows : {RowsOf(status["devices"], "device"), awaited, gids, status["workers"],
                           RowsOf(status["limits"], "resource")}) {
    PrintSection(rows);
  }
  return 0;
}

int Counters(const Options& options) {
  Json counters = FetchReport(Topic::kOverview)["counters"];
  const std::string only = options.device.value_or("");
  if (!only.empty()) counters = Json{{only, FindDevice(counters, only)}};
  for (Json& device : counters) {
    for (Json* set : {&device["device"], &device["ports"]["1"]}) {
      for (auto next = set->begin(); options.nonzero && next != set->end();) {
        next = *next == 0 ? set->erase(next) : std::next(next);
      }
    }
  }
  if (options.json) return PrintJson(counters);
  PrintOutline(counters);
  return 0;
}

int Res(const Options& options) {
  const std::string device = options.device.value_or("");
  if (!device.empty()) FindDevice(FetchReport(Topic::kOverview)["counters"], device);

  Json tables = FetchReport(Topic::kResources);
  if (!options.kind.empty()) tables = Json{{options.kind, tables[options.kind]}};
  for (Json& table : tables) {
    auto& rows = table.get_ref<Json::array_t&>();
    std::erase_if(rows, [&](const Json& row) {
      return (options.pid && row["pid"] != *options.pid) ||
             (!device.empty() && row["device"] != device);
    });
    std::ranges::stable_sort(rows, {}, [](const Json& row) { return row["pid"].get<pid_t>(); });
  }
  if (options.json) return PrintJson(tables);

  for (const auto& [kind, rows] : tables.items()) {
    std::cout << (kind == tables.begin().key() ? "" : "\n") << kind << ": " << rows.size() << '\n';
    PrintTable(rows);
  }
  return 0;
}

int ListFaults(const Options& options) {
  const Json faults = FetchReport(Topic::kFaults);
  if (options.json) return PrintJson(faults);
  PrintTable(faults);
  return 0;
}

int Top(const Options& options) {
  const bool redraws = isatty(STDOUT_FILENO) != 0 && !options.count;

  Json before = FetchReport(Topic::kOverview);
  Time then = Now();
  for (uint64_t shown = 0; shown != options.count; ++shown) {
    std::this_thread::sleep_for(options.interval);
    Json after = FetchReport(Topic::kOverview);
    if (after["status"]["pid"] != before["status"]["pid"]) {
      throw std::runtime_error("the daemon has restarted");
    }
    const Time now = Now();
    const Json rates = Rates(before, after, std::chrono::duration<double>(now - then).count());
    then = now;
    before = std::move(after);
    if (options.json) {
      std::cout << rates << '\n';
    } else {
      std::cout << (redraws ? "\x1b[H\x1b[J" : shown == 0 ? "" : "\n");
      PrintTable(rates["devices"]);
      PrintSection(rates["workers"]);
    }
    std::cout.flush();
  }
  return 0;
}

}  // namespace verbsd::verbsctl
