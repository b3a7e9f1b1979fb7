#pragma once

#include <memory>
#include <optional>
#include <string>

#include "config/settings.h"
#include "daemon/net/hazards.h"
#include "daemon/net/netlink.h"
#include "daemon/net/next_hops.h"
#include "daemon/net/owned_ports.h"
#include "datapath/link/socket/udp_socket.h"
#include "datapath/worker/pause.h"

namespace verbsd::daemon {

// A network interface, which a RoCE device and an iWARP device may share. It follows the kernel's
// netdev of that name, and owns the link, the GID table, the next hops and the multicast groups.
class Interface {
 public:
  struct Host {
    EventLoop& loop;
    const datapath::Dpdk& dpdk;
    datapath::Workers& workers;
    Netlink& netlink;
    OwnedPorts& owned_ports;
    uint32_t max_rdma_mtu;
  };
  // Keeps the interface in a multicast group for as long as anyone holds it.
  using Membership = std::shared_ptr<const void>;

  Interface(const Host& host, const NetdevInfo& netdev);
  ~Interface() { CloseLink(); }

  const Host& host() const { return host_; }
  const std::string& name() const { return name_; }
  // Returns zero while the netdev does not exist.
  int index() const { return index_; }
  // This differs from state().up in that it ignores the link.
  bool netdev_is_up() const { return netdev_up_; }
  bool has_neighbours() const { return ethernet_; }
  const datapath::InterfaceState& state() const { return state_; }
  NextHops& next_hops() { return next_hops_; }
  datapath::WorkerInterface& On(const datapath::Pause& pause) { return on_workers_.Get(pause); }

  // Opens the link, which must not be open as another kind. With kNone it does nothing.
  void UseLink(config::LinkKind kind);
  void ReleaseLink();
  // Counts the frames that the link's receive rings have lost since the last call.
  void CountOverruns();
  // Takes up the netdev's new state, or with null its absence. Returns whether anything changed.
  bool Follow(const NetdevInfo* netdev);
  Membership Join(const wire::IpAddress& group);
  // Looks at the host afresh.
  std::vector<Hazard> FindHazards();

 private:
  class Group;

  void ReadState(const NetdevInfo* netdev);
  void Publish();
  void RejoinGroups();
  void LogNewHazards();
  datapath::Link::Netdev NetdevForLink() const;
  bool FollowWithLink();
  void OpenLink(config::LinkKind kind);
  void UpdateLink();
  void CloseLink();

  const Host host_;
  const std::string name_;
  bool ethernet_ = false;
  int index_ = 0;
  bool netdev_up_ = false;
  datapath::InterfaceState state_;
  std::vector<Sibling> siblings_;
  absl::flat_hash_map<wire::IpAddress, std::weak_ptr<Group>> groups_;

  config::LinkKind link_kind_ = config::LinkKind::kNone;
  datapath::Link* link_ = nullptr;  // Either `opened_link_`, or a port that DPDK owns.
  std::unique_ptr<datapath::Link> opened_link_;
  datapath::Link::Netdev link_netdev_;  // What the link was last told.
  std::string link_error_;
  std::optional<datapath::UdpSocket> udp_port_;

  datapath::NeighbourCache::Requests neighbour_requests_;
  datapath::PerWorker<datapath::WorkerInterface> on_workers_;
  NextHops next_hops_;

  std::vector<Hazard> logged_hazards_;
  // The check waits for the end of the event, in which a sibling may be about to get its device.
  EventLoop::Timeout hazard_check_{host_.loop, kNever, [this] { LogNewHazards(); }};
};

}  // namespace verbsd::daemon
