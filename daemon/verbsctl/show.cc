#include <iostream>

#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/connection.h"
#include "daemon/verbsctl/table.h"

// The commands that print tables.
namespace verbsd::verbsctl {
namespace {

using abi::Topic;

// Turns {"a": {...}, "b": {...}} into rows, with "a" and "b" in a first column.
Json RowsOf(const Json& objects, const char* column) {
  Json rows = Json::array();
  for (const auto& [name, fields] : objects.items()) {
    rows.emplace_back(Json{{column, name}}).update(fields);
  }
  return rows;
}

int PrintJson(const Json& json) {
  std::cout << json.dump(2) << '\n';
  return EXIT_SUCCESS;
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

}  // namespace verbsd::verbsctl
