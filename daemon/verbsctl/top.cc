#include <iostream>
#include <thread>

#include "daemon/verbsctl/commands.h"
#include "daemon/verbsctl/table.h"

// `verbsctl top` shows the differences between one report and the next.
namespace verbsd::verbsctl {
namespace {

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
         {"resent/s", rounded("retransmitted_pkts") + rounded("bulk_retransmitted_pkts") +
                          rounded("tcp_retrans_segs")},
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

// The QPs that have waited longest come first, and then the busiest.
Json QpRates(const Json& before, const Json& after, double seconds) {
  std::map<uint32_t, const Json*> earlier;
  for (const Json& qp : before) earlier[qp["lqpn"]] = &qp;
  Json::array_t rows;
  for (const Json& qp : after) {
    const auto found = earlier.find(qp["lqpn"]);
    const auto rate = [&](const char* figure) {
      const double start = found != earlier.end() ? (*found->second)[figure].get<double>() : 0;
      return std::llround((qp[figure].get<double>() - start) / seconds);
    };
    Json& row = rows.emplace_back();
    for (const char* field : {"pid", "comm", "device", "lqpn", "state", "peer", "mtu", "sq_used",
                              "rq_used", "oldest_ms"}) {
      row[field] = qp[field];
    }
    row.update({{"wrs/s", rate("wrs")},
                {"tx_pkts/s", rate("tx_pkts")},
                {"rx_pkts/s", rate("rx_pkts")},
                {"resent/s", rate("resent")},
                {"drops/s", rate("drops")},
                {"last_error", qp["last_error"]},
                {"cause", qp["cause"]}});
  }
  std::ranges::stable_sort(rows, std::greater(), [](const Json& row) {
    const auto number = [&](const char* field) { return row[field].get<int64_t>(); };
    return std::tuple(number("oldest_ms") / 1000, !row["cause"].get<std::string>().empty(),
                      number("wrs/s") + number("tx_pkts/s") + number("rx_pkts/s"));
  });
  return rows;
}

void PrintRates(const Json& rates) {
  constexpr std::ptrdiff_t kMaxQps = 20;
  PrintTable(rates["devices"]);
  PrintSection(rates["workers"]);
  const Json& qps = rates["qps"];
  PrintSection(Json::array_t(qps.begin(), qps.begin() + std::min(std::ssize(qps), kMaxQps)));
  if (std::ssize(qps) > kMaxQps) std::cout << "and " << std::ssize(qps) - kMaxQps << " more QPs\n";
}

Json FetchSample() {
  Json sample = FetchReport(abi::Topic::kOverview);
  sample["qps"] = std::move(FetchReport(abi::Topic::kResources)["qp"]);
  return sample;
}

}  // namespace

int Top(const Options& options) {
  const bool redraws = isatty(STDOUT_FILENO) != 0 && !options.count;

  Json before = FetchSample();
  Time then = Now();
  for (uint64_t shown = 0; shown != options.count; ++shown) {
    std::this_thread::sleep_for(options.interval);
    Json after = FetchSample();
    if (after["status"]["pid"] != before["status"]["pid"]) {
      throw std::runtime_error("the daemon has restarted");
    }
    const Time now = Now();
    const double seconds = std::chrono::duration<double>(now - then).count();
    Json rates = Rates(before, after, seconds);
    rates["qps"] = QpRates(before["qps"], after["qps"], seconds);
    then = now;
    before = std::move(after);
    if (options.json) {
      std::cout << rates << '\n';
    } else {
      std::cout << (redraws ? "\x1b[H\x1b[J" : shown == 0 ? "" : "\n");
      PrintRates(rates);
    }
    std::cout.flush();
  }
  return 0;
}

}  // namespace verbsd::verbsctl
