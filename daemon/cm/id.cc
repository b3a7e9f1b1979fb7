#include "daemon/cm/id.h"

#include "daemon/cm/channel.h"
#include "daemon/cm/iwarp_listener.h"
#include "daemon/cm/service.h"
#include "daemon/net/kernel_tcp.h"
#include "daemon/uverbs/attributes.h"
#include "datapath/incident/causes.h"
#include "datapath/os/log.h"
#include "datapath/os/posix.h"
#include "verbs_shim/abi/cm_events.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd::daemon {
namespace {

constexpr uint16_t kFirstUnprivilegedPort = 1024;
constexpr uint32_t kMaxBacklog = 1024;
constexpr uint8_t kDefaultAckTimeout = 17;  // As Linux's RDMA CM gives a RoCE QP: 0.54 seconds.

constexpr int64_t kQueuedEventSize = 512;

void CheckDepths(const rdma_ucm_conn_param& parameters) {
  if (std::max(parameters.responder_resources, parameters.initiator_depth) >
      verbs::kMaxReadsAndAtomics) {
    Refuse(EINVAL, "a QP has at most ", verbs::kMaxReadsAndAtomics,
           " READs and atomics outstanding");
  }
}

SocketAddress WildcardOfFamily(const wire::IpAddress& ip) {
  return {ip.is_v4() ? wire::IpAddress::FromV4({}) : wire::IpAddress{}};
}

const char* PortSpaceName(uint16_t space) {
  if (space == RDMA_PS_TCP) return "TCP";
  if (space == RDMA_PS_UDP) return "UDP";
  return space == RDMA_PS_IB ? "IB" : "IPOIB";
}

}  // namespace

CmId::CmId(CmService& service, CmChannel& channel, uint32_t number, uint16_t space,
           ibv_qp_type qp_type)
    : service_(service),
      channel_(&channel),
      number_(number),
      qp_type_(qp_type),
      charge_(channel.client().ChargeFor(Resource::kCmIds)),
      binding_{.owner = this, .space = space},
      path_{.flow = {.hop_limit = wire::kDefaultHopLimit}, .ack_timeout = kDefaultAckTimeout} {}

CmId::~CmId() {
  if (connection_ != nullptr && connection_state_ == nullptr) ReportAbandoned();
  for (const auto& [number, join] : joins_) service_.members().erase(number);
  service_.ports().Unbind(binding_);
  connection_.reset();
}

bool CmId::MayUse(const Device& device) const {
  return abi::IsVisible(channel_->visible_devices(), device.name()) &&
         (binding_.space == RDMA_PS_TCP || device.capabilities().has_ud());
}

bool CmId::ListensOn(const Device& device) const {
  // An address can be on devices of both transports, but a bound id listens on only one of them.
  return MayUse(device) &&
         (local_.device == nullptr || local_.device->transport() == device.transport());
}

bool CmId::has_room() const { return unreported_requests_ < backlog_ && channel_->has_room(); }

SocketAddress CmId::WithScope(SocketAddress address) const {
  if (local_.device != nullptr) {
    address.scope = static_cast<uint32_t>(local_.device->interface().index());
  }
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
    binding_.afonly = Take<int>(value) != 0;
    afonly_chosen_ = true;
  } else if (name == RDMA_OPTION_ID_TOS) {
    path_.flow.traffic_class = value[0];
  } else {
    if ((qp_type_ != IBV_QPT_RC && qp_type_ != IBV_QPT_XRC_SEND) || value[0] > 31) {
      Refuse(EINVAL, "an ACK timeout is for a reliable requester, and at most 31");
    }
    ack_timeout_ = value[0];
  }
}

void CmId::Bind(const SocketAddress& address) {
  Require(state_ == State::kIdle);
  LocalAddress local;
  if (!address.ip.is_unspecified()) {
    const auto found = service_.FindLocal(std::bind_front(&CmId::MayUse, this), address);
    if (!found) service_.RefuseAddress(channel_->client(), address.ip);
    local = *found;
  }
  if (address.port != 0 && address.port < kFirstUnprivilegedPort && channel_->client().uid != 0) {
    Refuse(EACCES, "ports below ", kFirstUnprivilegedPort, " are for root");
  }
  binding_.address = address;
  if (address.ip == wire::IpAddress{} && !afonly_chosen_) binding_.afonly = IsV6OnlyByDefault();
  const bool may_use_tcp =
      !datagram() && std::ranges::any_of(service_.devices(), [&](const auto& device) {
        return MayUse(*device) && service_.AgentOf(*device).needs_tcp_port();
      });
  service_.ports().Bind(
      binding_, [&](const SocketAddress& picked) { return may_use_tcp && IsTcpPortTaken(picked); });
  local_ = local;
  state_ = State::kBound;
}

// librdmacm uses its newer commands only if this succeeds. It does in Linux with any devices.
void CmId::BindToInfiniBand() {
  Require(state_ == State::kIdle);
  state_ = State::kBoundToInfiniBand;
}

void CmId::Listen(uint32_t backlog) {
  if (state_ == State::kBoundToInfiniBand) Refuse(ENODEV, "no device is InfiniBand");
  if (state_ == State::kIdle) Bind({wire::IpAddress::FromV4({})});
  Require(state_ <= State::kListening);
  if (state_ != State::kListening) {
    auto listener = std::make_unique<IwarpListener>(*this);
    service_.ports().Listen(binding_);
    iwarp_listener_ = std::move(listener);
    ExplainUnheardTransport();
  }
  backlog_ = backlog == 0 ? kMaxBacklog : std::min(backlog, kMaxBacklog);
  state_ = State::kListening;
}

// A bound id must not hear a second device, since programs use its PD for every request, as
// rdma_get_request does. The kernel refuses that device's clients, so we never learn of them.
void CmId::ExplainUnheardTransport() const {
  for (const auto& device : service_.devices()) {
    if (!MayUse(*device) || ListensOn(*device) || !device->Has(source()) ||
        !device->reaches_other_hosts() || !channel_->IsFirstHint()) {
      continue;
    }
    Log(Severity::kInfo, "pid ", channel_->client().pid, ": rdma_listen on ",
        binding_.address.ToString(), " serves ", local_.device->name(), " alone: for clients of ",
        device->name(), ", bind a wildcard address, or use `verbsctl run --device ", device->name(),
        "`");
  }
}

void CmId::ResolveAddr(const std::optional<SocketAddress>& source, SocketAddress destination,
                       Duration timeout) {
  if (destination.ip.is_unspecified()) destination.ip = destination.ip.LoopbackOfFamily();
  if (state_ == State::kIdle) Bind(source.value_or(WildcardOfFamily(destination.ip)));
  // An unread ADDR_ERROR blocks a retry, or one id could queue events without limit.
  Require(state_ == State::kBound && !address_error_unread_);
  if (binding_.address.ip.is_v4() != destination.ip.is_v4()) {
    Refuse(EINVAL, "the two addresses are of different families");
  }
  peer_ = destination;
  try {
    ChoosePath();
  } catch (const std::system_error& failure) {
    const int error = failure.code().value();
    ReportUnresolved(datapath::CauseOfRefusal(error), failure.what());
    return FailResolution(error);
  }
  state_ = State::kResolving;
  resolve_deadline_ = Now() + timeout;
  resolving_.emplace(service_.loop(), kNever, [this] { CheckResolution(); });
  local_.device->interface().next_hops().AddWaiter(*resolving_);
  CheckResolution();
}

void CmId::ChoosePath() {
  const SocketAddress& peer = peer_.value();
  const LocalAddress local =
      local_.device != nullptr ? local_
                               : service_.ChooseSource(std::bind_front(&CmId::MayUse, this), peer);
  const wire::IpAddress destination = peer.ip.is_loopback() ? local.gid : peer.ip;
  if (!local.device->is_up() || service_.faults().IsPortDown(channel().client(), *local.device)) {
    Refuse(ENETDOWN, local.device->name(), " is down");
  }
  if (local.gid.is_v4() != destination.is_v4()) {
    Refuse(ENETUNREACH, "a loopback address reaches no other");
  }
  service_.AgentOf(*local.device).Resolve(peer, {local.gid, destination});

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
  const auto status = local_.device->NextHopStatus(AddressPair::Of(path_.flow));
  if (status == kPending && Now() < resolve_deadline_) return resolving_->ArmBy(resolve_deadline_);
  resolving_.reset();
  if (status != kResolved) {
    ReportUnresolved(Cause::kUnreachable,
                     "the next hop does not answer ARP or neighbour discovery");
    return FailResolution(ETIMEDOUT);
  }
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
  connection_state_ = nullptr;
  half_open_ = {};
  Post(NewEvent(kDeviceRemoval));
}

void CmId::FailResolution(int error) {
  state_ = State::kBound;
  address_error_unread_ = true;
  channel_->Post(*this, NewEvent(kAddressError, -error));
}

// Ethernet has no subnet administrator to query for a path, so this succeeds at once.
void CmId::ResolveRoute() {
  Require(state_ == State::kAddressResolved);
  state_ = State::kRouteResolved;
  channel_->Post(*this, NewEvent(kRouteResolved));
}

// The program's own path takes the place of rdma_resolve_route.
void CmId::SetPath(Bytes records) {
  Require(state_ == State::kAddressResolved);
  path_ = ApplyPathRecords(path_, records);
  ResolveRoute();
}

void CmId::ResolveIbService() const {
  Require(state_ == State::kBound && local_.device != nullptr);
  Refuse(EOPNOTSUPP, "Ethernet has no subnet administrator to ask for a service");
}

CmRoute CmId::Route() const {
  CmRoute route{.space = binding_.space};
  if (state_ == State::kIdle || state_ == State::kBoundToInfiniBand) return route;
  route.source = source();
  route.destination = peer_ ? destination() : WildcardOfFamily(binding_.address.ip);
  // As in Linux, binding to a loopback address selects no device. libfabric binds to learn whether
  // the address implies a device, and would then offer no other.
  if (local_.device == nullptr || (!peer_ && local_.ip.is_loopback())) return route;

  const roce::cm::Path* negotiated = connection_ != nullptr ? connection_->path() : nullptr;
  route.device = local_.device;
  route.path = negotiated != nullptr ? *negotiated : path_;
  route.path.flow.source = local_.gid;
  route.has_path_record =
      state_ >= State::kRouteResolved && service_.AgentOf(*local_.device).has_path_records();
  return route;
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

void CmId::JoinMulticast(uint32_t number, uint64_t user_handle, const SocketAddress& group,
                         bool send_only) {
  Require(datagram() && local_.device != nullptr && state_ != State::kResolving);
  if (!group.ip.is_multicast() || group.ip.is_v4() != local_.gid.is_v4()) {
    Refuse(EINVAL, group.ip.ToString(), " is not a group of the id's address family");
  }
  joins_.emplace(number,
                 Multicast{channel_->client().ChargeFor(Resource::kMemberships),
                           send_only ? nullptr : local_.device->interface().Join(group.ip)});
  service_.members()[number] = this;

  wire::Flow flow = path_.flow;
  flow.source = local_.gid;
  flow.destination = group.ip;
  rdma_ucm_event_resp event{.uid = user_handle, .id = number, .event = kMulticastJoin};
  event.param.ud = {.qp_num = ToInteger(wire::kMulticastQp),
                    .qkey = kUdpQkey,
                    .ah_attr = ToAbi(AddressVectorOf(flow))};
  channel_->Post(*this, event);
}

uint32_t CmId::LeaveMulticast(uint32_t number) {
  service_.members().erase(number);
  return joins_.extract(number).mapped().events_reported;
}

rdma_ucm_event_resp CmId::NewEvent(uint32_t type, int status) const {
  return {
      .uid = user_handle_, .id = number_, .event = type, .status = static_cast<uint32_t>(status)};
}

void CmId::Post(const rdma_ucm_event_resp& event) {
  RecordConnectionState(event.event);
  if (user_handle_ != 0) channel_->Post(*this, event);
}

// librdmacm also reports the result of rdma_resolve_addrinfo to itself in this way.
void CmId::WriteEvent(uint32_t type, uint32_t status, uint64_t argument) {
  if (type != kUserEvent && type != kInternalEvent) Refuse(EINVAL, "only the CM sends that event");
  Require(user_handle_ != 0);
  if (written_events_.amount() == 0) {
    written_events_ = channel_->client().ChargeFor(Resource::kObjectMemory, 0);
  }
  written_events_.Add(kQueuedEventSize);
  rdma_ucm_event_resp event = NewEvent(type, static_cast<int>(status));
  std::memcpy(&event.param, &argument, sizeof argument);
  channel_->Post(*this, event);
}

void CmId::OnEventRead(const rdma_ucm_event_resp& event) {
  ++events_reported_;
  if (event.event >= kUserEvent) written_events_.Add(-kQueuedEventSize);
  if (event.event == kAddressError) address_error_unread_ = false;
  if (event.event == kConnectRequest) OnRequestDequeued();
  if (event.event == kMulticastJoin) ++joins_.at(event.id).events_reported;
}

void CmId::OnRequestDequeued() {
  --unreported_requests_;
  if (iwarp_listener_) iwarp_listener_->PostRequests();
}

CmConnection& CmId::connection() const {
  Require(connection_ != nullptr);
  return *connection_;
}

void CmId::Connect(const rdma_ucm_conn_param& parameters) try {
  Require(state_ == State::kRouteResolved && parameters.valid);
  CheckDepths(parameters);
  if (qp_type_ == IBV_QPT_XRC_RECV) Refuse(EINVAL, "with XRC, it is the sender that connects");
  if (destination().ip.is_multicast()) Refuse(EINVAL, "a group is joined, not connected to");
  path_.ack_timeout = ack_timeout_.value_or(path_.ack_timeout);
  connection_ = service_.AgentOf(*local_.device).Connect(*this, path_, parameters);
  state_ = State::kHasConnection;
  local_.device->Count(DeviceCounter::kCmConnects);
  connecting_since_ = Now();
  WatchForAnswer();
} catch (const std::system_error& refusal) {
  ReportRefusal("the call", refusal);
  throw;
}

void CmId::PostConnectRequest(const LocalAddress& local, const SocketAddress& peer,
                              std::unique_ptr<CmConnection> connection, Charge half_open) {
  CmId& child = service_.CreateId(*channel_, binding_.space, qp_type_);
  local.device->Count(DeviceCounter::kCmRequests);
  child.half_open_ = std::move(half_open);
  child.reported_ = false;
  child.is_passive_ = true;
  child.connecting_since_ = Now();
  child.state_ = State::kHasConnection;
  child.binding_.address = {local.ip, binding_.address.port};
  child.local_ = local;
  child.peer_ = peer;
  child.ack_timeout_ = ack_timeout_;
  child.connection_ = std::move(connection);
  child.connection_->SetId(child);

  rdma_ucm_event_resp event = NewEvent(kConnectRequest);
  event.id = child.number_;
  child.connection_->DescribeRequest(event);
  ++unreported_requests_;
  channel_->Post(*this, event);
}

// librdmacm also sends ACCEPT, without parameters, when the QP of the active side is ready.
void CmId::Accept(const rdma_ucm_conn_param& parameters) try {
  if (!parameters.valid) return connection().Confirm();
  CheckDepths(parameters);
  connection().Accept(parameters);
  if (connection_state_ == nullptr) WatchForAnswer();
  if (datagram()) RecordConnectionState(kEstablished);
} catch (const std::system_error& refusal) {
  ReportRefusal("rdma_accept", refusal);
  throw;
}

void CmId::Reject(uint8_t reason, Bytes private_data) {
  using enum wire::RejectReason;
  const auto why = reason == 0 ? kConsumer : static_cast<wire::RejectReason>(reason);
  if (why != kConsumer && why != kVendorOption) Refuse(EINVAL, "only the CM gives that reason");
  connection().Reject(static_cast<uint8_t>(why), private_data);
  ReportRejection("the program rejected it");
  connection_state_ = "REJECTED";
  half_open_ = {};
}

void CmId::CatchUp() {
  if (connection_ != nullptr) connection_->CatchUp();
}

void CmId::Disconnect() { connection().Disconnect(); }

void CmId::OnQpDisconnected() {
  if (connection_ != nullptr) connection_->OnQpDisconnected();
}

void CmId::Notify(uint32_t event) {
  if (event != IBV_EVENT_COMM_EST) Refuse(EINVAL, "only IBV_EVENT_COMM_EST means anything here");
  connection().Establish();
}

ib_uverbs_qp_attr CmId::QpAttributes(uint32_t state) const {
  Require(local_.device != nullptr && state <= IBV_QPS_ERR);
  ibv_qp_attr attributes{.qp_state = static_cast<ibv_qp_state>(state),
                         .qkey = kUdpQkey,
                         .port_num = verbs::kPortNumber};
  unsigned mask = service_.AgentOf(*local_.device).QpAttributes(*this, attributes);
  if (connection_ != nullptr) connection_->AddQpAttributes(attributes, mask);
  return ToAbi(attributes, mask);
}

void CmId::RecordConnectionState(uint32_t event) {
  const auto record = [&](const char* name, DeviceCounter counter) {
    if (connection_state_ == nullptr || std::string_view(connection_state_) != name) {
      local_.device->Count(counter);
    }
    connection_state_ = name;
    overdue_.reset();
    half_open_ = {};
  };
  switch (event) {
    case kConnectResponse:
    case kEstablished:
      return record("ESTABLISHED", DeviceCounter::kCmEstablished);
    case kRejected:
      return record("REJECTED", DeviceCounter::kCmRejected);
    case kUnreachable:
    case kConnectError:
      return record("FAILED", DeviceCounter::kCmFailed);
    case kDisconnected:
      return record("DISCONNECTED", DeviceCounter::kCmDisconnected);
    default:
      return;
  }
}

Row CmId::Describe() const {
  // The values are those of Linux's rdma_cm_state.
  constexpr uint32_t kConnect = 5;
  static const auto kStates = std::to_array<Constant>({{"IDLE", 0},
                                                       {"BOUND", 7},
                                                       {"LISTEN", 8},
                                                       {"RESOLVING", 1},
                                                       {"ADDR_RESOLVED", 2},
                                                       {"ROUTE_RESOLVED", 4},
                                                       {"CONNECTING", kConnect},
                                                       {"DEVICE_REMOVAL", 9},
                                                       {"BOUND", 7}});
  return channel_->client().DescribeObject(
      local_.device != nullptr ? local_.device->name() : "",
      {{"cm_idn", number_},
       {"state", connection_state_ != nullptr ? Constant{connection_state_, kConnect}
                                              : kStates[static_cast<size_t>(state_)]},
       {"ps", Constant{PortSpaceName(binding_.space), binding_.space}},
       {"src_addr", state_ != State::kIdle ? FieldValue(binding_.address) : ""},
       {"dst_addr", peer_ ? FieldValue(*peer_) : ""}});
}

}  // namespace verbsd::daemon
