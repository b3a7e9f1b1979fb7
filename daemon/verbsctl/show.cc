#include <iostream>
#include <thread>

#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/report.h"
#include "datapath/os/posix.h"

// The commands that print tables.
namespace verbsd::verbsctl {
namespace {

using daemon::Topic;

void PrintSection(const Json& rows) {
  if (!rows.empty()) std::cout << '\n';
  PrintTable(rows);
}

// Of the port counters whose names start so.
double Sum(const Json& counters, std::string_view prefix) {
  double sum = 0;
  for (const auto& [name, value] : counters["ports"]["1"].items()) {
    if (name.starts_with(prefix)) sum += value.get<double>();
  }
  return sum;
}

Json Rates(const Json& before, const Json& after, double seconds) {
  Json rates{{"devices", Json::array()}, {"workers", Json::array()}};
  for (const auto& device : before["counters"].items()) {
    const auto rate = [&](std::string_view counters) {
      return (Sum(after["counters"][device.key()], counters) - Sum(device.value(), counters)) /
             seconds;
    };
    const auto whole = [&](std::string_view counters) { return std::llround(rate(counters)); };
    rates["devices"].push_back(
        {{"device", device.key()},
         {"tx_mbit/s", rate("sent_bytes") * 8e-6},
         {"rx_mbit/s", rate("rcvd_bytes") * 8e-6},
         {"tx_pkts/s", whole("sent_pkts")},
         {"rx_pkts/s", whole("rcvd_pkts")},
         {"resent/s", whole("retransmitted_pkts") + whole("tcp_retrans_segs")},
         {"drops/s", whole("drop_")},
         {"errors/s", whole("req_cqe_error") + whole("resp_cqe_error")}});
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
  const Json status = Fetch(Topic::kOverview)["status"];
  if (options.json) return PrintJson(status), 0;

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
  Json counters = Fetch(Topic::kOverview)["counters"];
  const std::string only = options.device.value_or("");
  if (!only.empty()) counters = Json{{only, DeviceIn(counters, only)}};
  for (Json& device : counters) {
    for (Json* set : {&device["device"], &device["ports"]["1"]}) {
      for (auto next = set->begin(); options.nonzero && next != set->end();) {
        next = *next == 0 ? set->erase(next) : std::next(next);
      }
    }
  }
  options.json ? PrintJson(counters) : PrintOutline(counters);
  return 0;
}

int Res(const Options& options) {
  const std::string device = options.device.value_or("");
  if (!device.empty()) DeviceIn(Fetch(Topic::kOverview)["counters"], device);

  Json tables = Fetch(Topic::kResources);
  if (!options.kind.empty()) tables = Json{{options.kind, tables[options.kind]}};
  for (Json& table : tables) {
    auto& rows = table.get_ref<Json::array_t&>();
    std::erase_if(rows, [&](const Json& row) {
      return (options.pid && row["pid"] != *options.pid) ||
             (!device.empty() && row["device"] != device);
    });
    std::ranges::stable_sort(rows, {}, [](const Json& row) { return row["pid"].get<pid_t>(); });
  }
  if (options.json) return PrintJson(tables), 0;

  const char* gap = "";
  for (const auto& [kind, rows] : tables.items()) {
    std::cout << std::exchange(gap, "\n") << kind << ": " << rows.size() << '\n';
    PrintTable(rows);
  }
  return 0;
}

int Top(const Options& options) {
  const bool redraws = isatty(STDOUT_FILENO) != 0 && !options.count;

  Json before = Fetch(Topic::kOverview);
  Time then = Now();
  for (uint64_t shown = 0; shown != options.count; ++shown) {
    std::this_thread::sleep_for(options.interval);
    Json after = Fetch(Topic::kOverview);
    if (after["status"]["pid"] != before["status"]["pid"]) {
      throw std::runtime_error("the daemon has restarted");
    }
    const Time now = Now();
    const Json rates =
        Rates(before, after, std::chrono::duration<double>(now - std::exchange(then, now)).count());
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
