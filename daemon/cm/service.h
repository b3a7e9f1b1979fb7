#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "daemon/cm/id.h"
#include "daemon/cm/kernel_tcp.h"
#include "daemon/cm/owned_port_tcp.h"
#include "daemon/cm/port_space.h"
#include "daemon/control/event_loop.h"
#include "daemon/device/device.h"
#include "protocol/roce/cm/manager.h"

namespace verbsd::daemon {

class IwarpConnection;

// What all of the daemon's RDMA CM clients share: ids, ports, and each device's connection manager.
class CmService {
 public:
  CmService(EventLoop& loop, const Devices& devices, Netlink& netlink);
  CmService(const CmService&) = delete;
  CmService& operator=(const CmService&) = delete;
  ~CmService();

  EventLoop& loop() const { return loop_; }
  const Devices& devices() const { return devices_; }
  Netlink& netlink() const { return netlink_; }
  PortSpace& ports() { return ports_; }
  roce::cm::Manager& manager(const Device& device);
  // Null for a device that reaches only this host.
  StreamSource* SourceOf(const Device& device);
  bool IsLocal(const SocketAddress& address) const;

  // Returns what a worker is to call when that id's QP leaves its connection.
  std::function<void()> WatchStream(uint32_t id, IwarpConnection& connection);
  void ForgetStream(uint32_t id) { streams_.erase(id); }

  // For an id or a multicast join.
  uint32_t NewNumber();
  CmId& CreateId(CmChannel& channel, uint16_t space, bool datagram);
  // Null if there is none. An id keeps its number when it moves to another channel.
  CmId* FindId(uint32_t number) const;
  void DestroyId(CmId& id);
  void AwaitResolution(CmId& id) { resolving_.insert(&id); }

  void OnDevicesAdded();
  void Receive(const datapath::ReceivedMad& received);
  // Also notices neighbours that have been resolved. Returns when it next has something to do.
  Time RunTimers(Time now);

 private:
  class Agent;

  bool IsLocalGid(const wire::IpAddress& gid) const;
  void OnStreamsEnded();

  EventLoop& loop_;
  const Devices& devices_;
  Netlink& netlink_;
  PortSpace ports_;
  std::vector<std::unique_ptr<Agent>> agents_;  // By device number.
  KernelTcp kernel_tcp_{loop_};
  OwnedPortTcp tcp_{loop_, devices_, kernel_tcp_};
  absl::flat_hash_map<uint32_t, IwarpConnection*> streams_;
  std::mutex ended_mutex_;
  std::vector<uint32_t> ended_;
  UniqueFd ended_fd_ = MakeEventFd();
  EventLoop::Watch ended_watch_;
  absl::flat_hash_map<uint32_t, std::unique_ptr<CmId>> ids_;
  absl::flat_hash_set<CmId*> resolving_;
  uint32_t last_number_ = 0;
};

}  // namespace verbsd::daemon
