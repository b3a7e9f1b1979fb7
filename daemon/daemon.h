#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include <absl/container/node_hash_map.h>

#include "config/settings.h"
#include "daemon/cm/service.h"
#include "daemon/device.h"
#include "daemon/event_loop.h"
#include "daemon/netlink.h"
#include "daemon/owned_ports.h"
#include "daemon/server.h"
#include "daemon/sysfs_tree.h"
#include "datapath/dpdk.h"
#include "datapath/worker.h"

namespace verbsd::daemon {

// The control thread: owns the workers, the devices and the clients, and wires them together.
class Daemon {
 public:
  // `stop_fd` becomes readable when it is time to stop.
  Daemon(config::Settings settings, const std::filesystem::path& runtime_dir, int stop_fd);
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
  void AddDevice(const Interface& interface, const config::DeviceSettings& settings);
  void AddLateDevices(const std::vector<Interface>& interfaces);
  void AddPrivateDevices(const std::vector<Interface>& interfaces);
  void OnNetlink();
  void FollowInterfaces();
  void OnWorkerCall();
  std::unique_ptr<Session> Open(Exchange& exchange, const Peer& peer);
  std::unique_ptr<Session> OpenDevice(Exchange& exchange, const Peer& peer);
  void AddLease(UniqueFd holder);
  Time RunTimers();

  config::Settings settings_;
  bool stopping_ = false;
  Time last_used_ = Now();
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
  EventLoop::Watch stop_watch_;
  EventLoop::Watch netlink_watch_;
  EventLoop::Watch worker_watch_;
};

}  // namespace verbsd::daemon
