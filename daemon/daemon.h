#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "config/settings.h"
#include "daemon/cm/service.h"
#include "daemon/control/capacity.h"
#include "daemon/control/server.h"
#include "daemon/device/device_table.h"
#include "daemon/fault/table.h"
#include "daemon/observe/metrics.h"

namespace verbsd::daemon {

// The control thread. It owns the workers, the devices and the clients, and wires them together.
class Daemon {
 public:
  using SettingsReader = std::function<config::Settings()>;

  // `signals` is a signalfd. SIGHUP reloads the settings, and any other signal stops the daemon.
  Daemon(config::Settings settings, SettingsReader read_again,
         const std::filesystem::path& runtime_dir, int signals);
  ~Daemon();

  void Run();

 private:
  // `verbsctl run` keeps a private daemon alive until the other end of `holder` is closed.
  struct Lease {
    UniqueFd holder;
    EventLoop::Watch ended;
    int log_level;
  };

  void OnSignal(int signals);
  void Reload();
  void FinishDisconnecting();
  void Refresh();
  void ReviewTrouble();
  std::unique_ptr<Session> Open(Exchange& exchange, Client client);
  std::unique_ptr<Session> OpenDevice(Exchange& exchange, const Client& client);
  std::unique_ptr<Session> Report(Exchange& exchange, const Client& client);
  std::unique_ptr<Session> ProbePeer(Exchange& exchange, const Client& client);
  Overview MakeOverview();
  void AddLease(UniqueFd holder, uint64_t log_level);
  void EndLease(int fd);
  void ApplyLogLevel();
  bool IsUsed() const;
  void StopIfUnused();

  config::Settings settings_;
  SettingsReader read_again_;
  bool last_reload_succeeded_ = true;
  const std::time_t started_ = std::time(nullptr);
  bool stopping_ = false;
  bool was_leased_ = false;
  int default_log_level_ = settings_.log_level;  // It is for a lease that names none.
  Quotas quotas_{ResolveLimits(settings_, MeasureCapacity())};

  EventLoop loop_;
  Netlink netlink_;
  datapath::Dpdk dpdk_;
  datapath::Workers workers_;
  OwnedPorts owned_ports_{loop_, dpdk_, workers_, settings_};
  DeviceTable devices_;
  FaultTable faults_{loop_, devices_.all(), [this] {
                       if (server_) server_->CloseFailedSessions();
                     }};
  TestRuns runs_{[this](const TestRun& run) { faults_.OnRunEnded(run); }};
  CmService cm_{loop_, devices_.all(), netlink_, faults_, devices_.next_index()};
  absl::flat_hash_map<int, std::unique_ptr<Lease>> leases_;
  UniqueFd lease_file_;  // Only a private daemon has this: see abi::kLeaseName.
  Recency recency_;
  std::optional<Server> server_;
  std::optional<MetricsEndpoint> metrics_;

  EventLoop::Watch signal_watch_;
  EventLoop::Timeout refresh_{loop_, Now(), [this] { Refresh(); }};
  std::optional<EventLoop::Timeout> idle_timer_;
};

}  // namespace verbsd::daemon
