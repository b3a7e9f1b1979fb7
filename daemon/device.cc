#include "daemon/device.h"

#include <algorithm>
#include <bit>

#include "daemon/gid_table.h"
#include "daemon/kernel_sockets.h"
#include "daemon/refusal.h"
#include "datapath/link/af_packet_link.h"
#include "datapath/log.h"

namespace verbsd::daemon {
namespace {

using datapath::Port;

constexpr uint32_t kMinMtu = 256;

uint32_t ActiveMtuFor(uint32_t interface_mtu) {
  const size_t room =
      std::max<size_t>(interface_mtu, kMinMtu + wire::kMaxOverhead) - wire::kMaxOverhead;
  return static_cast<uint32_t>(std::bit_floor(std::min(room, wire::kMaxMtu)));
}

config::LinkKind ChooseLink(config::LinkKind wanted, const Interface& interface) {
  using enum config::LinkKind;
  if (interface.loopback) return kNone;
  return wanted == kAuto ? kAfPacket : wanted;
}

}  // namespace

class Device::Group {
 public:
  Group(Device& device, const wire::IpAddress& address) : device_(device), address_(address) {
    if (device.link_) member_ = JoinMulticastGroup(device.interface_index_, address);
    device_.ForEachPort([&](Port& port) { port.groups()[address_]; });
  }
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() {
    device_.ForEachPort([&](Port& port) { port.groups().erase(address_); });
    device_.groups_.erase(address_);
  }

 private:
  Device& device_;
  wire::IpAddress address_;
  UniqueFd member_;
};

Device::Device(const Host& host, uint16_t number, const Guid& guid,
               const config::DeviceSettings& settings, const Interface& interface)
    : host_(host),
      number_(number),
      guid_(guid),
      link_kind_(ChooseLink(settings.link, interface)),
      transport_(settings.transport),
      netdev_(interface.name),
      name_(settings.name),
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
  if (link_kind_ != config::LinkKind::kNone && !is_iwarp() && !interface.ethernet) {
    throw std::runtime_error(netdev_ +
                             " is not an Ethernet interface: only --link none can serve it");
  }
  for (const auto& worker : host_.workers) {
    const datapath::Worker::Pause pause(*worker);
    worker->AddPort();
  }
  Follow(&interface);
  unannounced_.clear();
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

bool Device::Follow(const Interface* interface) {
  datapath::PortState next = state_;
  next.up = interface != nullptr && interface->up && interface->mtu >= kMinMtu + wire::kMaxOverhead;
  if (interface != nullptr) {
    next.mac = interface->mac;
    next.active_mtu = ActiveMtuFor(interface->mtu);
  }
  UpdateGidTable(next.gids, next.mac,
                 interface != nullptr ? interface->addresses : std::vector<wire::IpAddress>{});
  const int index = interface != nullptr ? interface->index : 0;
  const bool needs_link = index != 0 && link_kind_ != config::LinkKind::kNone && !is_iwarp();
  if (next == state_ && index == interface_index_ && needs_link == (link_ != nullptr)) return false;

  if (next.gids != state_.gids) unannounced_.push_back(IBV_EVENT_GID_CHANGE);
  if (next.up != state_.up)
    unannounced_.push_back(next.up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
  if (state_.up && !next.up) Count(PortCounter::kLinkDowned);
  state_ = std::move(next);
  // An iWARP device's ports only count: they must not claim the address for RoCE packets.
  if (!is_iwarp()) ForEachPort([&](Port& port) { port.SetState(state_); });

  // A link is bound to one interface, with frames of one size.
  if (std::exchange(interface_index_, index) != index || state_.active_mtu > link_mtu_) {
    next_hops_.SetInterface(index);
    CloseLink();
    if (needs_link) OpenLink();
  }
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

void Device::OpenLink() {
  auto link = datapath::OpenAfPacketLink(host_.dpdk, netdev_, state_.active_mtu,
                                         static_cast<unsigned>(host_.workers.size()));
  udp_port_ = HoldRocePort(interface_index_);
  link_ = std::move(link);
  link_mtu_ = state_.active_mtu;
  size_t worker = 0;
  ForEachPort([&](Port& port) { port.SetLink(&link_->queue(worker++)); });
}

void Device::CloseLink() {
  if (!link_) return;
  ForEachPort([](Port& port) { port.SetLink(nullptr); });
  link_.reset();
  link_mtu_ = 0;
  udp_port_ = {};
}

bool Device::IsLocal(const wire::IpAddress& address) {
  if (GidIndex(address)) return true;
  datapath::Worker& any = *host_.workers.front();
  const datapath::Worker::Pause pause(any);
  return any.PortOwning(address) != nullptr;
}

NextHops::Status Device::NeighbourStatus(const wire::IpAddress& destination) {
  if (wire::ImpliedMac(destination) || IsLocal(destination)) return NextHops::Status::kResolved;
  return next_hops_.StatusOf(destination);
}

void Device::SendMad(const wire::Flow& flow, const wire::Mad& mad) {
  datapath::Worker& any = *host_.workers.front();
  const datapath::Worker::Pause pause(any);
  any.port(number_).SendMad(flow, mad);
}

void Device::Reach(const wire::IpAddress& destination) {
  if (destination.is_multicast() || IsLocal(destination)) return;
  if (link_kind_ == config::LinkKind::kNone) {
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
