#include "daemon/net/interface.h"

#include <algorithm>
#include <bit>

#include "daemon/net/gid_table.h"
#include "daemon/net/socket_address.h"
#include "datapath/link/link.h"
#include "datapath/os/log.h"
#include "protocol/failure.h"

namespace verbsd::daemon {
namespace {

using config::LinkKind;
using datapath::Link;
using datapath::Pause;

// The interface's MTU must hold a packet of the smallest RDMA MTU, which is 256 bytes.
constexpr size_t kMinInterfaceMtu = 256 + wire::kMaxOverhead;

uint32_t ActiveMtuFor(uint32_t interface_mtu) {
  const size_t room = std::max<size_t>(interface_mtu, kMinInterfaceMtu) - wire::kMaxOverhead;
  return static_cast<uint32_t>(std::bit_floor(std::min(room, wire::kMaxMtu)));
}

// The kernel sees every frame that a raw link does, and would answer "port unreachable" if nobody
// held UDP port 4791. Holding it also keeps a second RoCE stack off the interface.
datapath::UdpSocket HoldRocePort(int interface) {
  datapath::UdpSocket holder(interface);
  holder.RefuseAll();
  holder.BindToRocePort();
  return holder;
}

// While this is open the kernel speaks IGMP or MLD for the group, and the NIC accepts its frames.
UniqueFd JoinMulticastGroup(int interface, const wire::IpAddress& group) {
  constexpr const char* kDoing = "joining a multicast group";
  UniqueFd member(CheckCall(socket(FamilyOf(group), SOCK_DGRAM | SOCK_CLOEXEC, 0), kDoing));
  group_req request{.gr_interface = static_cast<uint32_t>(interface)};
  const sockaddr_in6 address = SocketAddress{group}.ToSockaddr();
  std::memcpy(&request.gr_group, &address, sizeof address);
  const int level = group.is_v4() ? IPPROTO_IP : IPPROTO_IPV6;
  CheckCall(setsockopt(member.get(), level, MCAST_JOIN_GROUP, &request, sizeof request), kDoing);
  return member;
}

}  // namespace

class Interface::Group {
 public:
  Group(Interface& interface, const wire::IpAddress& address)
      : interface_(interface), address_(address) {
    JoinInKernel();
    interface.state_.groups.insert(address);
  }
  Group(Group&&) = delete;
  // The link may go on receiving the group's packets until its next update.
  ~Group() {
    interface_.state_.groups.erase(address_);
    interface_.groups_.erase(address_);
    interface_.Publish();
  }

  // The old socket is closed first, or it would take the new one's membership with it.
  void JoinInKernel() {
    kernel_member_ = {};
    if (interface_.link_ == nullptr || interface_.index_ == 0) return;
    kernel_member_ = JoinMulticastGroup(interface_.index_, address_);
  }

 private:
  Interface& interface_;
  wire::IpAddress address_;
  UniqueFd kernel_member_;
};

Interface::Interface(const Host& host, const NetdevInfo& netdev)
    : host_(host),
      name_(netdev.name),
      neighbour_requests_(host.loop, [this](const auto& ends) { next_hops_.Track(ends); }),
      on_workers_(host.workers,
                  [this](const Pause& pause) {
                    return std::make_unique<datapath::WorkerInterface>(pause->interfaces,
                                                                       neighbour_requests_);
                  }),
      next_hops_(host.loop, host.netlink, on_workers_) {
  Follow(&netdev);
}

void Interface::ReadState(const NetdevInfo* netdev) {
  index_ = netdev != nullptr ? netdev->index : 0;
  netdev_up_ = netdev != nullptr && netdev->up && netdev->mtu >= kMinInterfaceMtu;
  if (netdev != nullptr) {
    ethernet_ = netdev->ethernet;
    state_.mac = netdev->mac;
    state_.mtu = netdev->mtu;
    state_.active_mtu = std::min(ActiveMtuFor(netdev->mtu), std::bit_floor(host_.max_rdma_mtu));
  }
  UpdateGidTable(state_.gids, state_.mac,
                 netdev != nullptr ? netdev->addresses : std::vector<wire::IpAddress>{});
  siblings_ = netdev != nullptr ? netdev->siblings : std::vector<Sibling>{};
  state_.siblings.clear();
  for (const Sibling& sibling : siblings_) state_.siblings.push_back(sibling.address);
  next_hops_.SetInterface(index_);
}

bool Interface::Follow(const NetdevInfo* netdev) {
  const auto before = std::tuple(state_, index_, netdev_up_);
  const int index_while_up = state_.up ? index_ : 0;
  ReadState(netdev);
  const bool link_works = link_kind_ == LinkKind::kNone || FollowWithLink();
  state_.up = netdev_up_ && link_works;
  if (state_.up && index_ != index_while_up) RejoinGroups();
  if (before == std::tie(state_, index_, netdev_up_)) return false;
  hazard_check_.ArmBy(Now());
  Publish();
  return true;
}

void Interface::Publish() {
  on_workers_.ForEach([&](datapath::WorkerInterface& each) { each.SetState(state_); });
}

Interface::Membership Interface::Join(const wire::IpAddress& group) {
  if (const auto found = groups_.find(group); found != groups_.end()) return found->second.lock();
  if (groups_.size() == verbs::kMaxMulticastGroups) Refuse(ENOMEM, "too many multicast groups");
  auto joined = std::make_shared<Group>(*this, group);
  groups_[group] = joined;
  if (link_ != nullptr && link_error_.empty()) UpdateLink();
  Publish();
  return joined;
}

// The kernel forgets the memberships of a netdev that is deleted, or that leaves the namespace.
void Interface::RejoinGroups() {
  for (const auto& [address, group] : groups_) {
    try {
      group.lock()->JoinInKernel();
    } catch (const std::system_error& failure) {
      Log(Severity::kError, name_, ": ", address.ToString(), ": ", failure.what());
    }
  }
}

std::vector<Hazard> Interface::FindHazards() {
  std::vector<Hazard> hazards;
  if (link_ == nullptr) return hazards;
  const auto add = [&](const std::optional<Hazard>& hazard) {
    if (hazard && std::ranges::count(hazards, *hazard) == 0) hazards.push_back(*hazard);
  };
  add(CheckForRoceNic(name_));
  for (const auto& [netdev, address] : siblings_) {
    const bool served = Pause(host_.workers[0])->roce.LinkedPortOwning(address) != nullptr;
    if (!served) add(CheckForArpFlux(name_, netdev));
  }
  return hazards;
}

void Interface::LogNewHazards() {
  const std::vector<Hazard> before = std::exchange(logged_hazards_, FindHazards());
  for (const Hazard& hazard : logged_hazards_) {
    if (std::ranges::count(before, hazard) != 0) continue;
    Log(Severity::kWarning, hazard.finding, ": ", hazard.remedy);
  }
}

void Interface::UseLink(LinkKind kind) {
  if (kind == link_kind_ || kind == LinkKind::kNone) return;
  if (kind != LinkKind::kSocket && !ethernet_) {
    throw std::runtime_error(name_ + " is not an Ethernet interface: serve it with link socket");
  }
  OpenLink(kind);
  link_kind_ = kind;
  hazard_check_.ArmBy(Now());
}

void Interface::ReleaseLink() {
  CloseLink();
  link_kind_ = LinkKind::kNone;
  link_error_.clear();
  state_.up = netdev_up_;
  Publish();
}

void Interface::CountOverruns() {
  if (link_ == nullptr) return;
  for (datapath::Worker& worker : host_.workers) {
    const uint64_t lost = link_->queue(worker.index()).TakeOverruns();
    if (lost == 0) continue;
    const Pause pause(worker);
    On(pause).counters().Add(PortCounter::kDropRxRingFull, lost);
  }
}

Link::Netdev Interface::NetdevForLink() const {
  Link::Netdev netdev{name_, index_, state_.mtu, state_.mac, state_.gids};
  std::erase(netdev.addresses, wire::IpAddress{});
  netdev.addresses.insert(netdev.addresses.end(), state_.groups.begin(), state_.groups.end());
  netdev.addresses.insert(netdev.addresses.end(), state_.siblings.begin(), state_.siblings.end());
  return netdev;
}

// Returns false if the link cannot serve the netdev as it now is.
bool Interface::FollowWithLink() {
  // A link that we opened is bound to one ifindex, and af_packet's frames have a fixed size.
  const bool outgrown =
      link_kind_ == LinkKind::kAfPacket && state_.active_mtu > ActiveMtuFor(link_netdev_.mtu);
  if (opened_link_ && (index_ != link_netdev_.index || outgrown)) CloseLink();
  if (index_ == 0) return false;

  try {
    if (link_ == nullptr) {
      OpenLink(link_kind_);
    } else if (NetdevForLink() != link_netdev_ || !link_error_.empty()) {
      UpdateLink();
    }
    link_error_.clear();
    return true;
  } catch (const std::exception& failure) {
    if (link_error_ != failure.what()) Log(Severity::kError, name_, ": ", failure.what());
    link_error_ = failure.what();
    return false;
  }
}

void Interface::OpenLink(LinkKind kind) {
  const Link::Netdev netdev = NetdevForLink();
  const auto workers = static_cast<unsigned>(host_.workers.size());
  std::optional<datapath::UdpSocket> udp_port;
  std::unique_ptr<Link> opened;
  if (kind == LinkKind::kSocket) {
    opened = datapath::OpenSocketLink(netdev, workers);
  } else if (kind == LinkKind::kAfXdp) {
    udp_port = HoldRocePort(index_);
    opened = datapath::OpenAfXdpLink(netdev, workers);
  } else if (kind == LinkKind::kAfPacket) {
    udp_port = HoldRocePort(index_);
    opened = datapath::OpenAfPacketLink(host_.dpdk, name_, state_.active_mtu, workers);
  }
  Link& link = opened ? *opened : host_.owned_ports.LinkOf(name_);

  const datapath::PauseAll all(host_.workers);
  link.ApplyNetdevState(netdev);
  udp_port_ = std::move(udp_port);
  opened_link_ = std::move(opened);
  link_ = &link;
  link_netdev_ = netdev;
  size_t worker = 0;
  on_workers_.ForEach(
      [&](datapath::WorkerInterface& each) { each.SetLink(&link.queue(worker++)); });
}

void Interface::UpdateLink() {
  const Link::Netdev netdev = NetdevForLink();
  const datapath::PauseAll all(host_.workers);
  link_->ApplyNetdevState(netdev);
  link_netdev_ = netdev;
}

void Interface::CloseLink() {
  on_workers_.ForEach([](datapath::WorkerInterface& each) { each.SetLink(nullptr); });
  link_ = nullptr;
  opened_link_.reset();
  udp_port_.reset();
}

}  // namespace verbsd::daemon
