#include "daemon/device/device.h"

#include <algorithm>
#include <bit>

#include "daemon/control/refusal.h"
#include "daemon/net/gid_table.h"
#include "daemon/net/kernel_sockets.h"
#include "datapath/link/dpdk/af_packet_link.h"
#include "datapath/link/socket/socket_link.h"
#include "datapath/link/xdp/af_xdp_link.h"
#include "datapath/os/log.h"
#include "datapath/worker/pause_all.h"

namespace verbsd::daemon {
namespace {

using config::LinkKind;
using datapath::Link;
using datapath::Port;

constexpr uint32_t kMinMtu = 256;

uint32_t ActiveMtuFor(uint32_t interface_mtu) {
  const size_t room =
      std::max<size_t>(interface_mtu, kMinMtu + wire::kMaxOverhead) - wire::kMaxOverhead;
  return static_cast<uint32_t>(std::bit_floor(std::min(room, wire::kMaxMtu)));
}

LinkKind ChooseLink(LinkKind wanted, const NetdevInfo& interface) {
  if (interface.loopback) return LinkKind::kNone;
  return wanted == LinkKind::kAuto ? LinkKind::kSocket : wanted;
}

}  // namespace

class Device::Group {
 public:
  Group(Device& device, const wire::IpAddress& address) : device_(device), address_(address) {
    if (device.link_ != nullptr) {
      member_ = JoinMulticastGroup(device.interface_index_, address);
      Link::Netdev netdev = device.link_netdev_;
      netdev.addresses.push_back(address);
      device.TellLink(std::move(netdev));
    }
    device_.ForEachPort([&](Port& port) { port.groups()[address_]; });
  }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  // The link may go on taking the group's packets until it is next told anything.
  ~Group() {
    device_.ForEachPort([&](Port& port) { port.groups().erase(address_); });
    device_.groups_.erase(address_);
    std::erase(device_.link_netdev_.addresses, address_);
  }

 private:
  Device& device_;
  wire::IpAddress address_;
  UniqueFd member_;
};

Device::Device(const Host& host, uint16_t number, const Guid& guid,
               const config::DeviceSettings& settings, const NetdevInfo& interface)
    : host_(host),
      number_(number),
      guid_(guid),
      link_kind_(ChooseLink(settings.link, interface)),
      transport_(settings.transport),
      netdev_(interface.name),
      name_(settings.name),
      interface_index_(interface.index),
      has_neighbours_(interface.ethernet),
      link_(host.owned_ports.LinkFor(settings)),
      needs_link_(link_ != nullptr || (link_kind_ != LinkKind::kNone && !is_iwarp())),
      next_hops_(
          host.netlink,
          {.publish =
               [this](const auto& destination, const auto& mac) {
                 ForEachPort([&](Port& port) { port.SetNeighbour(destination, mac); });
               },
           .take_used =
               [this](const auto& destination) {
                 bool used = false;
                 ForEachPort([&](Port& port) { used |= port.neighbours().TakeUsed(destination); });
                 return used;
               }}) {
  if (needs_link_ && link_kind_ != LinkKind::kSocket && !interface.ethernet) {
    throw std::runtime_error(netdev_ + " is not an Ethernet interface: serve it with link socket");
  }
  state_ = StateOf(&interface);
  state_.ecn = host.roce.ecn;
  state_.bulk_leg = host.roce.bulk_leg;
  next_hops_.SetInterface(interface_index_);
  // What can fail comes first, since a worker's port cannot be taken back.
  if (needs_link_) OpenLink(NetdevOf(interface, state_));
  for (const auto& worker : host_.workers) {
    const datapath::Worker::Pause pause(*worker);
    worker->AddPort();
  }
  Publish();
  if (needs_link_) AttachLink();
}

Device::~Device() { CloseLink(); }

void Device::ForEachPort(const std::function<void(Port&)>& visit) {
  for (const auto& worker : host_.workers) {
    const datapath::Worker::Pause pause(*worker);
    visit(worker->port(number_));
  }
}

ibv_mtu Device::active_mtu() const {
  return static_cast<ibv_mtu>(IBV_MTU_256 + std::countr_zero(state_.active_mtu / kMinMtu));
}

std::optional<uint8_t> Device::GidIndex(const wire::IpAddress& address) const {
  const auto found = std::ranges::find(state_.gids, address);
  if (found == state_.gids.end() || address.is_unspecified()) return std::nullopt;
  return static_cast<uint8_t>(found - state_.gids.begin());
}

bool Device::Has(const SocketAddress& address) const {
  const bool elsewhere = address.ip.is_link_local() && address.scope != 0 &&
                         address.scope != static_cast<uint32_t>(interface_index_);
  return !elsewhere && GidIndex(address.ip);
}

datapath::Worker& Device::WorkerOfQp(uint32_t number) const {
  return **std::ranges::find_if(host_.workers,
                                [&](const auto& worker) { return worker->Serves(number); });
}

datapath::PortState Device::StateOf(const NetdevInfo* interface) const {
  datapath::PortState state = state_;
  state.up =
      interface != nullptr && interface->up && interface->mtu >= kMinMtu + wire::kMaxOverhead;
  if (interface != nullptr) {
    state.mac = interface->mac;
    state.interface_mtu = interface->mtu;
    state.active_mtu = ActiveMtuFor(interface->mtu);
  }
  UpdateGidTable(state.gids, state.mac,
                 interface != nullptr ? interface->addresses : std::vector<wire::IpAddress>{});
  return state;
}

// An iWARP device's ports must not claim the addresses for RoCE packets.
void Device::Publish() {
  datapath::PortState state = state_;
  if (is_iwarp()) state.gids.swap(state.tcp_addresses);
  ForEachPort([&](Port& port) { port.SetState(state); });
}

bool Device::Follow(const NetdevInfo* interface) {
  datapath::PortState next = StateOf(interface);
  if (needs_link_ && !FollowWithLink(interface, next)) next.up = false;
  const int index = interface != nullptr ? interface->index : 0;
  if (next == state_ && index == interface_index_) return false;

  if (next.gids != state_.gids) unannounced_.push_back(IBV_EVENT_GID_CHANGE);
  if (next.up != state_.up)
    unannounced_.push_back(next.up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  if (state_.up && !next.up) Count(PortCounter::kLinkDowned);
  state_ = std::move(next);
  interface_index_ = index;
  next_hops_.SetInterface(index);
  Publish();
  return true;
}

void Device::Announce() {
  for (const ibv_event_type event : std::exchange(unannounced_, {})) {
    if (event != IBV_EVENT_GID_CHANGE) {
      Log(Severity::kInfo, name_, ": the port is ", event == IBV_EVENT_PORT_ACTIVE ? "up" : "down");
    }
    for (Observer* observer : observers_) observer->OnPortEvent(event);
  }
}

Link::Netdev Device::NetdevOf(const NetdevInfo& interface, const datapath::PortState& state) {
  Link::Netdev netdev{interface.name, interface.index, interface.mtu, interface.mac, state.gids};
  std::erase(netdev.addresses, wire::IpAddress{});
  for (const auto& [group, members] : groups_) netdev.addresses.push_back(group);
  return netdev;
}

// False if the link cannot serve the interface as it now is.
bool Device::FollowWithLink(const NetdevInfo* interface, const datapath::PortState& state) {
  // A link that we opened is bound to one interface, and af_packet's frames have one size.
  const bool outgrown =
      link_kind_ == LinkKind::kAfPacket && state.active_mtu > ActiveMtuFor(link_netdev_.mtu);
  if (opened_ && (interface == nullptr || interface->index != link_netdev_.index || outgrown)) {
    CloseLink();
  }
  if (interface == nullptr) return false;
  try {
    Link::Netdev netdev = NetdevOf(*interface, state);
    if (link_ == nullptr) {
      OpenLink(netdev);
      AttachLink();
    } else if (netdev != link_netdev_ || !link_fault_.empty()) {
      TellLink(std::move(netdev));
    }
    link_fault_.clear();
    return true;
  } catch (const std::exception& failure) {
    if (std::exchange(link_fault_, failure.what()) != failure.what()) {
      Log(Severity::kError, name_, ": ", link_fault_);
    }
    return false;
  }
}

void Device::OpenLink(const Link::Netdev& netdev) {
  if (link_kind_ == LinkKind::kDpdk) return TellLink(netdev);
  const auto workers = static_cast<unsigned>(host_.workers.size());
  std::optional<datapath::UdpSocket> holder;
  std::unique_ptr<Link> link;
  if (link_kind_ == LinkKind::kSocket) {
    link = datapath::OpenSocketLink(netdev, workers);
  } else {
    holder = HoldRocePort(netdev.index);
    link = link_kind_ == LinkKind::kAfXdp
               ? datapath::OpenAfXdpLink(netdev, workers)
               : datapath::OpenAfPacketLink(host_.dpdk, netdev_, ActiveMtuFor(netdev.mtu), workers);
  }
  link->Follow(netdev);
  udp_port_ = std::move(holder);
  opened_ = std::move(link);
  link_ = opened_.get();
  link_netdev_ = netdev;
}

void Device::TellLink(Link::Netdev netdev) {
  const datapath::PauseAll pause(host_.workers);
  link_->Follow(netdev);
  link_netdev_ = std::move(netdev);
}

void Device::AttachLink() {
  size_t worker = 0;
  ForEachPort([&](Port& port) { port.SetLink(&link_->queue(worker++)); });
}

void Device::CloseLink() {
  if (link_ == nullptr) return;
  ForEachPort([](Port& port) { port.SetLink(nullptr); });
  link_ = nullptr;
  opened_.reset();
  udp_port_.reset();
}

bool Device::IsLocal(const wire::IpAddress& address) {
  if (GidIndex(address)) return true;
  datapath::Worker& any = *host_.workers.front();
  const datapath::Worker::Pause pause(any);
  return any.PortOwning(address) != nullptr;
}

NextHops::Status Device::NeighbourStatus(const wire::IpAddress& destination) {
  using enum NextHops::Status;
  if (!has_neighbours_ || wire::ImpliedMac(destination)) return kResolved;
  // IsLocal pauses a worker, so it comes last.
  const NextHops::Status status = next_hops_.StatusOf(destination);
  return status == kFailed && IsLocal(destination) ? kResolved : status;
}

// With one worker, all packets share each queue. With more, the second round takes what the first
// has passed from one to another.
void Device::KeepBehindData(const wire::Mad& mad) {
  if (host_.workers.size() == 1 || mad.attribute() != wire::CmAttribute::kDreq) return;
  for (int round = 0; round < 2; ++round) {
    for (const auto& worker : host_.workers) {
      const datapath::Worker::Pause pause(*worker);
      worker->DrainQueues();
    }
  }
}

void Device::SendMad(const wire::Flow& flow, const wire::Mad& mad) {
  KeepBehindData(mad);
  datapath::Worker& any = *host_.workers.front();
  const datapath::Worker::Pause pause(any);
  any.port(number_).SendMad(flow, mad);
}

void Device::Reach(const wire::IpAddress& destination) {
  if (destination.is_multicast() || IsLocal(destination)) return;
  if (link_kind_ == LinkKind::kNone) {
    Refuse(ENETUNREACH, destination.ToString(), " is on another host, and ", name_,
           " reaches only this one: start `verbsd --netdev IF` to reach others");
  }
  if (!wire::ImpliedMac(destination) && !next_hops_.Want(destination)) {
    Refuse(ENETUNREACH, "there is no route to ", destination.ToString(), " through ", netdev_);
  }
}

Device::Membership Device::Join(const wire::IpAddress& group) {
  if (const auto found = groups_.find(group); found != groups_.end()) return found->second.lock();
  if (groups_.size() == verbs::kMaxMulticastGroups) Refuse(ENOMEM, "too many multicast groups");
  auto joined = std::make_shared<Group>(*this, group);
  groups_[group] = joined;
  return joined;
}

Device::Totals Device::ReadCounters() {
  Totals sum = totals_;
  ForEachPort([&](Port& port) {
    if (port.link() != nullptr) {
      port.counters().Add(PortCounter::kDropRxRingFull, port.link()->TakeOverruns());
    }
    sum.port += port.counters();
    sum.device += port.device_counters();
  });
  return sum;
}

}  // namespace verbsd::daemon
