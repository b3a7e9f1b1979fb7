#include "daemon/cm/id.h"

#include "daemon/cm/channel.h"
#include "daemon/cm/event_types.h"
#include "daemon/cm/iwarp_listener.h"
#include "daemon/cm/service.h"
#include "daemon/net/kernel_tcp.h"
#include "daemon/uverbs/attributes.h"
#include "datapath/os/log.h"
#include "datapath/os/posix.h"
#include "verbs_shim/abi/runtime_dir.h"

// An id's addresses: binding, listening, resolving and multicast. id_connection.cc and id_report.cc
// have the rest.
namespace verbsd::daemon {
namespace {

constexpr uint16_t kFirstUnprivilegedPort = 1024;
constexpr uint32_t kMaxBacklog = 1024;
constexpr uint8_t kDefaultAckTimeout = 17;  // As Linux's RDMA CM gives a RoCE QP: 0.54 seconds.

}  // namespace

CmId::CmId(CmService& service, CmChannel& channel, uint32_t number, uint16_t space, bool datagram)
    : service_(service),
      channel_(&channel),
      number_(number),
      datagram_(datagram),
      charge_(channel.peer().Take(Resource::kCmIds)),
      binding_{.owner = this, .space = space},
      path_{.flow = {.hop_limit = wire::kDefaultHopLimit}, .ack_timeout = kDefaultAckTimeout} {}

CmId::~CmId() {
  service_.ports().Unbind(binding_);
  connection_.reset();
}

bool CmId::MayUse(const Device& device) const {
  return abi::IsVisible(channel_->visible_devices(), device.name()) &&
         (binding_.space == RDMA_PS_TCP || device.capabilities().has_ud());
}

bool CmId::ListensOn(const Device& device) const {
  // The address that it is bound to can be on several devices, but it has one transport.
  return MayUse(device) &&
         (local_.device == nullptr || local_.device->transport() == device.transport());
}

bool CmId::has_room() const { return unreported_requests_ < backlog_ && channel_->has_room(); }

SocketAddress CmId::Scoped(SocketAddress address) const {
  if (local_.device != nullptr)
    address.scope = static_cast<uint32_t>(local_.device->interface().index());
  return address;
}

void CmId::Require(bool allowed) const {
  if (!allowed) Refuse(EINVAL, "id ", number_, " is in the wrong state");
}

void CmId::SetOption(uint32_t name, Bytes value) {
  const bool is_flag = name == RDMA_OPTION_ID_REUSEADDR || name == RDMA_OPTION_ID_AFONLY;
  if (name > RDMA_OPTION_ID_ACK_TIMEOUT) Refuse(ENOSYS, "unknown option");
  if (value.size() != (is_flag ? sizeof(int) : 1)) Refuse(EINVAL, "the value has the wrong size");
  if (name == RDMA_OPTION_ID_REUSEADDR) {
    const bool reuse = Take<int>(value) != 0;
    Require(state_ == State::kIdle || (reuse && state_ != State::kListening));
    binding_.reuse_address = reuse;
  } else if (name == RDMA_OPTION_ID_AFONLY) {
    Require(state_ <= State::kBound);
    binding_.one_family = Take<int>(value) != 0;
  } else if (name == RDMA_OPTION_ID_TOS) {
    path_.flow.traffic_class = value[0];
  } else {
    if (datagram_ || value[0] > 31) Refuse(EINVAL, "an ACK timeout is for RC, and at most 31");
    ack_timeout_ = value[0];
  }
}

void CmId::Bind(const SocketAddress& address) {
  Require(state_ == State::kIdle);
  LocalAddress local;
  if (!address.ip.is_unspecified()) {
    const auto found = FindLocal(service_.devices(), std::bind_front(&CmId::MayUse, this), address);
    if (!found)
      Refuse(ENODEV, "no device that the process can see has address ", address.ip.ToString());
    local = *found;
  }
  if (address.port != 0 && address.port < kFirstUnprivilegedPort && channel_->peer().uid != 0) {
    Refuse(EACCES, "ports below ", kFirstUnprivilegedPort, " are for root");
  }
  binding_.address = address;
  const bool may_use_tcp =
      !datagram_ && std::ranges::any_of(service_.devices(), [&](const auto& device) {
        return MayUse(*device) && service_.AgentOf(*device).needs_tcp_port();
      });
  service_.ports().Bind(
      binding_, [&](const SocketAddress& picked) { return may_use_tcp && IsTcpPortTaken(picked); });
  local_ = local;
  state_ = State::kBound;
}

void CmId::Listen(uint32_t backlog) {
  if (state_ == State::kIdle) Bind({wire::IpAddress::FromV4({})});
  Require(state_ <= State::kListening);
  if (state_ != State::kListening) {
    auto streams = std::make_unique<IwarpListener>(*this);
    service_.ports().Listen(binding_);
    iwarp_listener_ = std::move(streams);
  }
  backlog_ = backlog == 0 ? kMaxBacklog : std::min(backlog, kMaxBacklog);
  state_ = State::kListening;
}

void CmId::ResolveAddress(const std::optional<SocketAddress>& source, SocketAddress destination,
                          Duration timeout) {
  if (destination.ip.is_unspecified()) destination.ip = destination.ip.LoopbackOfFamily();
  if (state_ == State::kIdle) {
    Bind(source.value_or(
        SocketAddress{destination.ip.is_v4() ? wire::IpAddress::FromV4({}) : wire::IpAddress{}}));
  }
  // Or one id could queue events without end.
  Require(state_ == State::kBound && !address_error_unread_);
  if (binding_.address.ip.is_v4() != destination.ip.is_v4())
    Refuse(EINVAL, "the two addresses are of different families");
  peer_ = destination;
  try {
    FindPath();
  } catch (const std::system_error& failure) {
    Log(Severity::kWarning, "pid ", channel_->peer().pid, ": rdma_resolve_addr: ", failure.what());
    return FailResolution(failure.code().value());
  }
  state_ = State::kResolving;
  resolve_by_ = Now() + timeout;
  resolving_.emplace(service_.loop(), kNever, [this] { CheckResolution(); });
  local_.device->interface().next_hops().AddWaiter(*resolving_);
  CheckResolution();
}

void CmId::FindPath() {
  const SocketAddress& peer = peer_.value();
  const LocalAddress local =
      local_.device != nullptr
          ? local_
          : ChooseSource(service_.devices(), std::bind_front(&CmId::MayUse, this),
                         service_.netlink(), peer);
  const wire::IpAddress destination = peer.ip.is_loopback() ? local.gid : peer.ip;
  if (!local.device->is_up()) Refuse(ENETDOWN, local.device->name(), " is down");
  if (local.gid.is_v4() != destination.is_v4())
    Refuse(ENETUNREACH, "a loopback address reaches no other");
  service_.AgentOf(*local.device).Resolve(peer, destination);

  local_ = local;
  binding_.address.ip = local.ip;
  path_.flow.source = local.gid;
  path_.flow.destination = destination;
  path_.flow.flow_label = Random() & 0xfffff;
  path_.flow.source_port = wire::EntropyPort(path_.flow.flow_label);
  path_.mtu = local.device->active_mtu();
}

void CmId::CheckResolution() {
  using enum NextHops::Status;
  const auto status = service_.AgentOf(*local_.device).ResolutionOf(path_.flow.destination);
  if (status == kPending && Now() < resolve_by_) return resolving_->ArmBy(resolve_by_);
  resolving_.reset();
  if (status != kResolved) return FailResolution(ETIMEDOUT);
  state_ = State::kAddressResolved;
  channel_->Post(*this, NewEvent(kAddressResolved));
}

void CmId::OnDeviceRemoval() {
  resolving_.reset();
  for (auto& [number, join] : joins_) join.membership.reset();
  connection_.reset();
  service_.ports().Unbind(binding_);
  binding_.listening = false;
  iwarp_listener_.reset();
  local_.device = nullptr;
  state_ = State::kDeviceRemoved;
  outcome_ = nullptr;
  half_open_ = {};
  Post(NewEvent(kDeviceRemoval));
}

void CmId::FailResolution(int error) {
  state_ = State::kBound;
  address_error_unread_ = true;
  channel_->Post(*this, NewEvent(kAddressError, -error));
}

// Ethernet has no subnet manager to ask.
void CmId::ResolveRoute() {
  Require(state_ == State::kAddressResolved);
  state_ = State::kRouteResolved;
  channel_->Post(*this, NewEvent(kRouteResolved));
}

rdma_ucm_query_route_resp CmId::QueryRoute() const {
  // Without netlink the library knows a device only by its GUID.
  rdma_ucm_query_route_resp response{.ibdev_index = UINT32_MAX};
  if (state_ != State::kIdle) response.src_addr = source().ToSockaddr();
  if (peer_) response.dst_addr = destination().ToSockaddr();
  // As in Linux, binding to a loopback address names no device. libfabric does that to learn
  // whether it was asked for one, and would offer no other.
  if (local_.device == nullptr || (!peer_ && local_.ip.is_loopback())) return response;

  const roce::cm::Path* agreed = connection_ != nullptr ? connection_->path() : nullptr;
  const roce::cm::Path& path = agreed != nullptr ? *agreed : path_;
  response.node_guid = std::bit_cast<uint64_t>(local_.device->guid());
  response.port_num = verbs::kPortNumber;
  response.num_paths =
      state_ >= State::kRouteResolved && service_.AgentOf(*local_.device).has_path_records();
  constexpr uint8_t kExactly = 2;
  response.ib_route[0] = {.flow_label = htonl(path.flow.flow_label),
                          .reversible = 1,
                          .mtu = path.mtu,
                          .pkey = wire::kDefaultPkey,
                          .hop_limit = path.flow.hop_limit,
                          .traffic_class = path.flow.traffic_class,
                          .numb_path = 1,
                          .mtu_selector = kExactly,
                          .rate_selector = kExactly,
                          .rate = IBV_RATE_10_GBPS,
                          .packet_life_time_selector = kExactly,
                          .packet_life_time = kDefaultAckTimeout - 1};
  std::ranges::copy(local_.gid.bytes, response.ib_route[0].sgid);
  std::ranges::copy(path.flow.destination.bytes, response.ib_route[0].dgid);
  return response;
}

ibv_ah_attr CmId::AddressVectorOf(const wire::Flow& flow) const {
  ibv_ah_attr address{
      .grh = {.flow_label = flow.flow_label,
              .sgid_index = local_.device->GidIndex(flow.source).value_or(UINT8_MAX),
              .hop_limit = flow.hop_limit,
              .traffic_class = flow.traffic_class},
      .is_global = 1,
      .port_num = verbs::kPortNumber};
  std::ranges::copy(flow.destination.bytes, address.grh.dgid.raw);
  return address;
}

void CmId::Join(uint32_t number, uint64_t user_handle, const SocketAddress& group) {
  Require(datagram_ && local_.device != nullptr && state_ != State::kResolving);
  if (!group.ip.is_multicast() || group.ip.is_v4() != local_.gid.is_v4()) {
    Refuse(EINVAL, group.ip.ToString(), " is not a group of the id's address family");
  }
  joins_.emplace(number, Multicast{channel_->peer().Take(Resource::kMemberships),
                                   local_.device->interface().Join(group.ip)});

  wire::Flow flow = path_.flow;
  flow.source = local_.gid;
  flow.destination = group.ip;
  rdma_ucm_event_resp event{.uid = user_handle, .id = number, .event = kMulticastJoin};
  event.param.ud = {.qp_num = ToInteger(wire::kMulticastQp),
                    .qkey = kUdpQkey,
                    .ah_attr = ToAbi(AddressVectorOf(flow))};
  channel_->Post(*this, event);
}

uint32_t CmId::Leave(uint32_t number) { return joins_.extract(number).mapped().events_reported; }

rdma_ucm_event_resp CmId::NewEvent(uint32_t type, int status) const {
  return {
      .uid = user_handle_, .id = number_, .event = type, .status = static_cast<uint32_t>(status)};
}

void CmId::Post(const rdma_ucm_event_resp& event) {
  NoteOutcome(event.event);
  if (user_handle_ != 0) channel_->Post(*this, event);
}

void CmId::OnReported(const rdma_ucm_event_resp& event) {
  ++events_reported_;
  if (event.event == kAddressError) address_error_unread_ = false;
  if (event.event == kConnectRequest) OnRequestGone();
  if (event.event == kMulticastJoin) ++joins_.at(event.id).events_reported;
}

void CmId::OnRequestGone() {
  --unreported_requests_;
  if (iwarp_listener_) iwarp_listener_->Offer();
}

}  // namespace verbsd::daemon
