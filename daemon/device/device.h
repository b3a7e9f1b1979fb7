#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include "config/settings.h"
#include "daemon/net/netlink.h"
#include "daemon/net/next_hops.h"
#include "daemon/net/owned_ports.h"
#include "daemon/net/socket_address.h"
#include "datapath/link/socket/udp_socket.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

using wire::Guid;

// An RDMA device with one port, on a network interface whose state it follows.
class Device {
 public:
  class Observer {
   public:
    virtual ~Observer() = default;
    virtual void OnPortEvent(ibv_event_type event) = 0;
  };

  // Keeps the port in a multicast group for as long as anyone holds it.
  using Membership = std::shared_ptr<const void>;

  struct Totals {
    PortCounters port;
    DeviceCounters device;
  };

  struct Host {
    const datapath::Dpdk& dpdk;
    const datapath::Worker::Team& workers;
    Netlink& netlink;
    const config::RoceSettings& roce;
    const config::IwarpSettings& iwarp;
    OwnedPorts& owned_ports;
  };

  // Devices are numbered from 0, in the order that they are made.
  Device(const Host& host, uint16_t number, const Guid& guid,
         const config::DeviceSettings& settings, const NetdevInfo& interface);
  Device(const Device&) = delete;
  Device& operator=(const Device&) = delete;
  ~Device();

  const std::string& name() const { return name_; }
  const std::string& netdev() const { return netdev_; }
  int interface_index() const { return interface_index_; }
  uint16_t number() const { return number_; }
  const Guid& guid() const { return guid_; }
  config::LinkKind link_kind() const { return link_kind_; }
  datapath::Worker& WorkerOfQp(uint32_t number) const;
  config::Transport transport() const { return transport_; }
  bool is_iwarp() const { return transport_ == config::Transport::kIwarp; }
  const config::IwarpSettings& iwarp_settings() const { return host_.iwarp; }
  const datapath::PortState& state() const { return state_; }
  ibv_mtu active_mtu() const;
  std::optional<uint8_t> GidIndex(const wire::IpAddress& address) const;
  // A link-local address with a scope is only that interface's.
  bool Has(const SocketAddress& address) const;
  NextHops& next_hops() { return next_hops_; }
  const datapath::Worker::Team& workers() const { return host_.workers; }

  void AddObserver(Observer& observer) { observers_.insert(&observer); }
  void RemoveObserver(Observer& observer) { observers_.erase(&observer); }

  // Takes up the interface's new state, or with null its absence. False if nothing changed. The
  // events that it causes wait for Announce.
  bool Follow(const NetdevInfo* interface);
  void Announce();

  // Prepares to send to another host. Refuses if there is no way there.
  void Reach(const wire::IpAddress& destination);
  NextHops::Status NeighbourStatus(const wire::IpAddress& destination);
  // Keeps a disconnect request from overtaking a QP's last packets in another worker's queue.
  void KeepBehindData(const wire::Mad& mad);
  void SendMad(const wire::Flow& flow, const wire::Mad& mad);
  Membership Join(const wire::IpAddress& group);

  // Whether this device's ports poll a link. On a port that DPDK owns only one device's do: the
  // RoCE device's, if there is one.
  bool has_link() const { return link_ != nullptr; }

  void Count(DeviceCounter counter) { totals_.device.Add(counter); }
  void Count(PortCounter counter) { totals_.port.Add(counter); }
  Totals ReadCounters();

 private:
  class Group;

  // Visits the port on each worker, with that worker paused.
  void ForEachPort(const std::function<void(datapath::Port&)>& visit);
  bool IsLocal(const wire::IpAddress& address);
  datapath::PortState StateOf(const NetdevInfo* interface) const;
  void Publish();

  datapath::Link::Netdev NetdevOf(const NetdevInfo& interface, const datapath::PortState& state);
  bool FollowWithLink(const NetdevInfo* interface, const datapath::PortState& state);
  void OpenLink(const datapath::Link::Netdev& netdev);
  void TellLink(datapath::Link::Netdev netdev);
  void AttachLink();
  void CloseLink();

  Host host_;
  uint16_t number_;
  Guid guid_;
  config::LinkKind link_kind_;
  config::Transport transport_;
  std::string netdev_;
  std::string name_;
  int interface_index_ = 0;
  datapath::PortState state_;
  bool has_neighbours_;   // A tunnel has none.
  datapath::Link* link_;  // `opened_`, or a port that DPDK owns, which outlives its interface.
  std::unique_ptr<datapath::Link> opened_;
  bool needs_link_;
  datapath::Link::Netdev link_netdev_;  // As the link knows it.
  std::string link_fault_;
  std::optional<datapath::UdpSocket> udp_port_;
  NextHops next_hops_;
  absl::flat_hash_map<wire::IpAddress, std::weak_ptr<Group>> groups_;
  absl::flat_hash_set<Observer*> observers_;
  std::vector<ibv_event_type> unannounced_;
  Totals totals_;  // What the control thread has counted.
};

using Devices = std::vector<std::unique_ptr<Device>>;

}  // namespace verbsd::daemon
