#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>

#include <absl/container/node_hash_map.h>

#include "config/settings.h"
#include "daemon/cm/service.h"
#include "daemon/control/event_loop.h"
#include "daemon/control/server.h"
#include "daemon/device/device.h"
#include "daemon/device/sysfs_tree.h"
#include "daemon/net/netlink.h"
#include "daemon/net/owned_ports.h"
#include "daemon/observe/metrics.h"
#include "datapath/eal/dpdk.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

// The control thread: owns the workers, the devices and the clients, and wires them together.
class Daemon {
 public:
  using SettingsReader = std::function<config::Settings()>;

  // `signals` is a signalfd. SIGHUP has the settings read again, and any other stops the daemon.
  Daemon(config::Settings settings, SettingsReader read_again,
         const std::filesystem::path& runtime_dir, int signals);
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  void Run();

 private:
  struct Lease {
    UniqueFd holder;
    std::optional<EventLoop::Watch> ended;
  };

  void CreateWorkers();
  void AddDevice(const NetdevInfo& interface, const config::DeviceSettings& settings);
  void AddLateDevices(const std::vector<NetdevInfo>& interfaces);
  void AddPrivateDevices(const std::vector<NetdevInfo>& interfaces);
  void OnSignal(int signals);
  void Reload();
  void SayGoodbye();
  void OnNetlink();
  void FollowInterfaces();
  void OnWorkerCall();
  std::unique_ptr<Session> Open(Exchange& exchange, const Peer& peer);
  std::unique_ptr<Session> OpenDevice(Exchange& exchange, const Peer& peer);
  std::unique_ptr<Session> Report(Exchange& exchange, const Peer& peer);
  Overview Look() const;
  void AddLease(UniqueFd holder);
  Time RunTimers();
  Time Refresh(Time now);
  Time LeaveIfUnused(Time now);

  config::Settings settings_;
  SettingsReader read_again_;
  bool last_reload_succeeded_ = true;
  const std::time_t started_ = std::time(nullptr);
  bool stopping_ = false;
  bool was_leased_ = false;
  Time last_used_ = Now();
  Time next_refresh_{};
  Quotas quotas_{settings_.limits};
  EventLoop loop_;
  Netlink netlink_;
  datapath::Dpdk dpdk_;
  UniqueFd worker_calls_ = MakeEventFd();
  datapath::Worker::Team workers_;
  OwnedPorts owned_ports_{loop_, dpdk_, workers_, settings_};
  SysfsTree sysfs_;
  Devices devices_;
  std::vector<config::DeviceSettings> awaited_;  // Their interfaces are not there yet.
  CmService cm_{loop_, devices_, netlink_};
  absl::node_hash_map<int, Lease> leases_;
  std::optional<Server> server_;
  std::optional<MetricsEndpoint> metrics_;
  EventLoop::Watch signal_watch_;
  EventLoop::Watch netlink_watch_;
  EventLoop::Watch worker_watch_;
};

}  // namespace verbsd::daemon
