#include "daemon/observe/metrics.h"

#include <prometheus/exposer.h>
#include <prometheus/metric_family.h>

#include <condition_variable>

#include <absl/strings/escaping.h>

#include "datapath/os/log.h"

namespace verbsd::daemon {
namespace {

using Families = std::vector<prometheus::MetricFamily>;
using Labels = std::vector<prometheus::ClientMetric::Label>;

// Sorts samples into their families. A name that ends in _total is a counter's.
class Exposition {
 public:
  void Add(const std::string& name, std::string_view help, auto value, Labels labels = {}) {
    const auto [entry, is_new] = index_by_name_.try_emplace(name, families_.size());
    if (is_new) {
      using enum prometheus::MetricType;
      families_.push_back(
          {"verbsd_" + name, std::string(help), name.ends_with("_total") ? Counter : Gauge});
    }
    const auto number = static_cast<double>(value);
    families_[entry->second].metric.push_back(
        {.label = std::move(labels), .counter = {number}, .gauge = {number}});
  }

  Families Take() { return std::move(families_); }

 private:
  Families families_;
  std::map<std::string, size_t> index_by_name_;
};

// Counters that differ only in a reason are one metric, so that a query can sum them.
void AddPortCounter(Exposition& out, const CounterInfo& info, uint64_t value, Labels labels) {
  struct Group {
    std::string_view prefix;
    const char* name;
    const char* help;
  };
  static constexpr auto kGroups = std::to_array<Group>({
      {"drop_", "drops_total", "Packets dropped"},
      {"terminate_sent_", "terminates_sent_total", "iWARP TERMINATE messages sent"},
      {"terminate_rcvd_", "terminates_rcvd_total", "iWARP TERMINATE messages received"},
  });
  for (const auto& [prefix, name, help] : kGroups) {
    if (!info.name.starts_with(prefix)) continue;
    labels.push_back({"reason", std::string(info.name.substr(prefix.size()))});
    return out.Add(name, help, value, std::move(labels));
  }
  out.Add(std::string(info.name) + "_total", info.help, value, std::move(labels));
}

// An interface's name can be any bytes, and one that is not UTF-8 would spoil the whole scrape.
void AddDevice(Exposition& out, Device& device) {
  const std::string name = absl::CHexEscape(device.name());
  const Labels port{{"device", name}, {"port", "1"}};
  out.Add("device_info", "Always 1: what each device runs on", 1,
          {{"device", name},
           {"netdev", absl::CHexEscape(device.interface().name())},
           {"transport", config::NameOf(device.transport())},
           {"link", config::NameOf(device.link_kind())}});
  out.Add("port_up", "Whether the port is active", device.is_up(), port);
  out.Add("port_mtu_bytes", "The port's active RDMA MTU", device.interface().state().active_mtu,
          port);
  out.Add("stalled_qps", "QPs whose oldest work request has made no progress for 3 seconds",
          device.incidents().stalled_qps().load(), {{"device", name}});
  for (size_t i = 0; i < datapath::Incident::kKindNames.size(); ++i) {
    out.Add("incidents_total", "Failures and other trouble that the log has warned of",
            device.incidents().log().warning_count(static_cast<datapath::Incident::Kind>(i)),
            {{"device", name}, {"kind", datapath::Incident::kKindNames[i]}});
  }

  const datapath::Counters totals = device.ReadCounters();
  totals.device.ForEach([&](const CounterInfo& info, uint64_t value) {
    out.Add(std::string(info.name) + "_total", info.help, value, {{"device", name}});
  });
  totals.port.ForEach([&](const CounterInfo& info, uint64_t value) {
    if (device.Reports(info)) AddPortCounter(out, info, value, port);
  });
}

void AddWorker(Exposition& out, const datapath::Worker& worker) {
  const Labels labels{{"worker", std::to_string(worker.index())}};
  const datapath::LoadMeter::Reading load = worker.load().Read();
  out.Add("worker_busy_seconds_total", "Time spent on work, leaving out idle polling",
          std::chrono::duration<double>(load.busy).count(), labels);
  out.Add("worker_bursts_total", "Turns of the poll loop that found work", load.bursts, labels);
  out.Add("worker_sleeps_total", "Times the worker went to sleep", load.sleeps, labels);
  out.Add("worker_contexts", "Open devices that the worker serves", worker.context_count(), labels);
}

// There is no label for users or processes: their number has no bound, and anyone may scrape.
void AddQuotas(Exposition& out, const Quotas& quotas) {
  for (size_t i = 0; i < config::kResources.size(); ++i) {
    const auto labels = [&](const char* scope) {
      return Labels{{"resource", config::kResources[i].name}, {"scope", scope}};
    };
    const auto add = [&](const char* scope, uint64_t used, uint64_t limit) {
      out.Add("resource_used", "What all users hold, or the one who holds most", used,
              labels(scope));
      if (limit != config::kUnlimited) {
        out.Add("resource_limit", "The most that may be held", limit, labels(scope));
      }
    };
    uint64_t most = 0;
    for (const auto& [uid, used] : quotas.used_by_user()) most = std::max(most, used[i]);
    add("overall", quotas.used()[i], quotas.limits().overall[i]);
    add("per_user", most, quotas.limits().per_user[i]);
    out.Add("resource_refusals_total", "Requests refused by a limit", quotas.refusals()[i],
            {{"resource", config::kResources[i].name}});
  }
}

Families Expose(const Overview& overview) {
  Exposition out;
  out.Add("build_info", "Always 1: the daemon's version", 1, {{"version", VERBSD_VERSION}});
  out.Add("start_time_seconds", "When the daemon started, in Unix time", overview.started);
  out.Add("config_last_reload_successful", "Whether the config file was good when last read",
          overview.last_reload_succeeded);
  out.Add("devices_awaited", "Configured devices that are not yet served", overview.awaited.size());
  out.Add("bad_requests_total", "Control messages that made no sense", overview.bad_requests);
  out.Add("shortages_total", "Requests that failed for want of descriptors or memory",
          overview.shortages);
  out.Add("log_lines_lost_total", "Lines that the log did not take", LostLogLines());
  for (const auto& device : overview.devices) AddDevice(out, *device);
  for (const auto& worker : overview.workers) AddWorker(out, worker);
  AddQuotas(out, overview.quotas);
  return out.Take();
}

}  // namespace

// Collect runs on an HTTP thread, and waits until the control thread has called Answer.
class MetricsEndpoint::Collector final : public prometheus::Collectable {
 public:
  int request_fd() const { return request_fd_.get(); }

  Families Collect() const override {
    std::unique_lock lock(mutex_);
    const uint64_t before = answers_;
    eventfd_write(request_fd(), 1);
    answered_.wait(lock, [&] { return answers_ != before || closed_; });
    return families_;
  }

  void Answer(const std::function<Overview()>& overview) {
    const std::lock_guard lock(mutex_);
    families_ = Expose(overview());
    ++answers_;
    answered_.notify_all();
  }

  void Close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    answered_.notify_all();
  }

 private:
  UniqueFd request_fd_ = MakeEventFd();
  mutable std::mutex mutex_;
  mutable std::condition_variable answered_;
  Families families_;
  uint64_t answers_ = 0;
  bool closed_ = false;
};

MetricsEndpoint::MetricsEndpoint(EventLoop& loop, const std::string& listen,
                                 std::function<Overview()> overview)
    : listen_(listen),
      collector_(std::make_shared<Collector>()),
      request_watch_(loop, collector_->request_fd(), EPOLLIN | EPOLLET,
                     [this, overview = std::move(overview)] { collector_->Answer(overview); }),
      retry_(loop, kNever, [this] { TryListen(); }) {
  TryListen();
}

void MetricsEndpoint::TryListen() {
  try {
    exposer_ = std::make_unique<prometheus::Exposer>(std::vector<std::string>{
        "listening_ports", listen_, "num_threads", "4", "request_timeout_ms", "5000"});
  } catch (const std::exception&) {
    if (!std::exchange(warned_, true)) {
      Log(Severity::kWarning, "cannot serve metrics on ", listen_,
          " yet: the port is taken or privileged, or the address is not this host's. "
          "It is tried every second");
    }
    return retry_.ArmBy(Now() + std::chrono::seconds(1));
  }
  exposer_->RegisterCollectable(collector_);
  Log(Severity::kInfo, "metrics at http://", listen_, "/metrics");
}

MetricsEndpoint::~MetricsEndpoint() { collector_->Close(); }

}  // namespace verbsd::daemon
