#include "daemon/cm/channel.h"

#include "daemon/cm/iwarp_listener.h"
#include "daemon/cm/service.h"
#include "daemon/cm/ucma_abi.h"
#include "datapath/os/log.h"
#include "datapath/os/posix.h"
#include "verbs_shim/abi/cm_events.h"
#include "verbs_shim/abi/tcp_port.h"

namespace verbsd::daemon {
namespace {

// Fields have been appended to some commands, and an older librdmacm does not send them.
template <typename Command>
Command ReadCommand(Exchange& exchange, size_t oldest_size) {
  if (exchange.body.size() < oldest_size) Refuse(EINVAL, "the command is truncated");
  Command command{};
  std::memcpy(&command, exchange.body.data(), std::min(sizeof command, exchange.body.size()));
  return command;
}

SocketAddress CheckedAddress(const sockaddr_in6& any) {
  const std::optional<SocketAddress> address = SocketAddress::From(any);
  if (!address) Refuse(EINVAL, "an address must be IPv4 or IPv6");
  return *address;
}

// Linux finds no RoCE or iWARP device for an address of AF_IB either.
SocketAddress CheckedAddress(const __kernel_sockaddr_storage& storage, uint16_t size) {
  if (storage.ss_family == AF_IB) Refuse(ENODEV, "no device is InfiniBand");
  if (size != (storage.ss_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6))) {
    Refuse(EINVAL, "an address has the wrong size");
  }
  Bytes bytes = AsBytes(storage);
  return CheckedAddress(Take<sockaddr_in6>(bytes));
}

Binding BindingOf(const abi::TcpPort& port) {
  return {.address = CheckedAddress(port.address), .afonly = port.v6_only != 0};
}

ibv_qp_type QpTypeOf(const rdma_ucm_create_id& create) {
  if (create.ps == RDMA_PS_TCP) return IBV_QPT_RC;
  if (create.ps == RDMA_PS_UDP || create.ps == RDMA_PS_IPOIB) return IBV_QPT_UD;
  for (const auto type : {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV}) {
    if (create.ps == RDMA_PS_IB && create.qp_type == type) return type;
  }
  Refuse(EINVAL, "unknown port space or QP type");
}

}  // namespace

CmChannel::CmChannel(CmService& service, const Client& client, Exchange& exchange)
    : service_(service),
      client_(client),
      visible_devices_(exchange.body.begin(), exchange.body.end()),
      secret_(Random<uint64_t>()) {
  std::array<int, 2> ends{};
  CheckCall(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()),
            "creating an event channel");
  daemon_end_ = UniqueFd(ends[0]);
  client_end_ = UniqueFd(ends[1]);
  exchange.reply.token = secret_;
  exchange.reply.is_checked = client_.run && client_.run->is_checked();
  exchange.borrowed_fds.push_back(client_end_.get());
}

CmChannel::~CmChannel() {
  membership_.Leave();
  for (CmId* id : ids_) service_.DestroyId(*id);
}

void CmChannel::CountObjects(ObjectCounts& counts) const {
  counts["cm_channels"] += 1;
  counts["cm_ids"] += ids_.size();
  counts["cm_listeners"] += std::ranges::count_if(ids_, &CmId::is_listening);
}

void CmChannel::List(Listing& listing) const {
  for (const CmId* id : ids_) listing.cm_ids.push_back(id->Describe());
}

void CmChannel::Handle(Exchange& exchange) {
  if (exchange.request.call == abi::Call::kReportFinding) {
    const auto [finding, text] = ReadFinding(exchange);
    if (client_.run && client_.run->OnFinding(finding, name_ + ": " + text) &&
        !service_.devices().empty()) {
      service_.devices().front()->Count(DeviceCounter::kCheckFindings);
    }
    return;
  }
  if (exchange.request.call != abi::Call::kUcma) Refuse(EINVAL, "it is not for an event channel");
  const uint32_t command = exchange.Read<rdma_ucm_cmd_hdr>().cmd;
  exchange.reply.error = ErrorOfCommand(command, exchange.body);
  if (exchange.reply.error != 0) return;
  try {
    Dispatch(command, exchange);
  } catch (const std::system_error& refusal) {
    repeats_command_ = refusal.code().value() == abi::kAskAgain;
    Log(Severity::kDebug, "pid ", client_.pid, ": RDMA CM command ", command, ": ", refusal.what());
    throw;
  }
}

void CmChannel::Dispatch(uint32_t command, Exchange& exchange) {
  switch (command) {
    case RDMA_USER_CM_CMD_CREATE_ID:
      return CreateId(exchange);
    case RDMA_USER_CM_CMD_DESTROY_ID: {
      CmId& id = FindId(exchange.Read<rdma_ucm_destroy_id>().id);
      id.CatchUp();
      return exchange.Respond(rdma_ucm_destroy_id_resp{DestroyId(id)});
    }
    case RDMA_USER_CM_CMD_BIND_IP: {
      const auto bind = exchange.Read<rdma_ucm_bind_ip>();
      return Id(bind.id).Bind(CheckedAddress(bind.addr));
    }
    case RDMA_USER_CM_CMD_BIND:
      return Bind(exchange);
    case RDMA_USER_CM_CMD_RESOLVE_IP: {
      const auto resolve = exchange.Read<rdma_ucm_resolve_ip>();
      RequireRoomForEvent();
      return Id(resolve.id)
          .ResolveAddr(SocketAddress::From(resolve.src_addr), CheckedAddress(resolve.dst_addr),
                       std::chrono::milliseconds(resolve.timeout_ms));
    }
    case RDMA_USER_CM_CMD_RESOLVE_ADDR:
      return ResolveAddr(exchange);
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
      return Id(exchange.Read<rdma_ucm_resolve_route>().id).ResolveRoute();
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
      return exchange.Respond(Id(exchange.Read<rdma_ucm_query>().id).Route().Whole());
    case RDMA_USER_CM_CMD_QUERY:
      return Query(exchange);
    case RDMA_USER_CM_CMD_LISTEN: {
      const auto listen = exchange.Read<rdma_ucm_listen>();
      return Id(listen.id).Listen(listen.backlog);
    }
    case RDMA_USER_CM_CMD_GET_EVENT:
      return GetEvent(exchange);
    case RDMA_USER_CM_CMD_SET_OPTION:
      return SetOption(exchange);
    case RDMA_USER_CM_CMD_MIGRATE_ID:
      return Migrate(exchange);
    case ucma::kResolveIbService:
      return Id(exchange.Read<uint32_t>()).ResolveIbService();
    case ucma::kWriteCmEvent: {
      const auto write = exchange.Read<ucma::WriteCmEvent>();
      RequireRoomForEvent();
      return Id(write.id).WriteEvent(write.event, write.status, write.argument);
    }
    case abi::kYieldTcpPort:
      return YieldTcpPort(BindingOf(exchange.Read<abi::TcpPort>()));
    case abi::kRetakeTcpPort:
      return RetakeTcpPort(BindingOf(exchange.Read<abi::TcpPort>()));
    case RDMA_USER_CM_CMD_GET_OPTION:
      Refuse(ENOSYS, "Linux lacks it too");
    default:
      return DispatchPeerCommand(command, exchange);
  }
}

// These are the commands for connections and multicast groups.
void CmChannel::DispatchPeerCommand(uint32_t command, Exchange& exchange) {
  switch (command) {
    case RDMA_USER_CM_CMD_CONNECT: {
      const auto connect = ReadCommand<rdma_ucm_connect>(exchange, offsetof(rdma_ucm_connect, ece));
      Id(connect.id).SetEce(connect.ece);
      return Id(connect.id).Connect(connect.conn_param);
    }
    case RDMA_USER_CM_CMD_ACCEPT:
      return Accept(exchange);
    case RDMA_USER_CM_CMD_REJECT: {
      const auto reject = exchange.Read<rdma_ucm_reject>();
      return Id(reject.id).Reject(reject.reason, {reject.private_data, reject.private_data_len});
    }
    case RDMA_USER_CM_CMD_DISCONNECT:
      return Id(exchange.Read<rdma_ucm_disconnect>().id).Disconnect();
    case RDMA_USER_CM_CMD_INIT_QP_ATTR: {
      const auto query = exchange.Read<rdma_ucm_init_qp_attr>();
      return exchange.Respond(Id(query.id).QpAttributes(query.qp_state));
    }
    case RDMA_USER_CM_CMD_NOTIFY: {
      const auto notify = exchange.Read<rdma_ucm_notify>();
      return Id(notify.id).Notify(notify.event);
    }
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST: {
      const auto join = exchange.Read<rdma_ucm_join_ip_mcast>();
      return Join(exchange, Id(join.id), join.uid, CheckedAddress(join.addr),
                  RDMA_MC_JOIN_FLAG_FULLMEMBER);
    }
    case RDMA_USER_CM_CMD_JOIN_MCAST: {
      const auto join = exchange.Read<rdma_ucm_join_mcast>();
      return Join(exchange, Id(join.id), join.uid, CheckedAddress(join.addr, join.addr_size),
                  join.join_flags);
    }
    case RDMA_USER_CM_CMD_LEAVE_MCAST:
      return Leave(exchange);
    default:
      Refuse(EINVAL, "it is unknown");
  }
}

CmId& CmChannel::FindId(uint32_t number) const {
  CmId* id = service_.FindId(number);
  if (id == nullptr || &id->channel() != this || !id->is_reported()) {
    Refuse(ENOENT, "the channel has no id ", number);
  }
  return *id;
}

CmId& CmChannel::Id(uint32_t number) const {
  CmId& id = FindId(number);
  if (id.is_removed()) Refuse(ENXIO, "the device of id ", number, " has been removed");
  return id;
}

void CmChannel::RequireRoomForEvent() const {
  if (events_.size() >= kMaxEvents) Refuse(ENOMEM, "the channel has too many unread events");
}

void CmChannel::CreateId(Exchange& exchange) {
  const auto create = exchange.Read<rdma_ucm_create_id>();
  const ibv_qp_type qp_type = QpTypeOf(create);
  if (!has_room()) Refuse(ENOMEM, "the channel has too many ids or unread events");
  CmId& id = service_.CreateId(*this, create.ps, qp_type,
                               static_cast<uint32_t>(exchange.request.argument));
  id.SetUserHandle(create.uid);
  exchange.Respond(rdma_ucm_create_id_resp{id.number()});
}

void CmChannel::Bind(Exchange& exchange) {
  const auto bind = exchange.Read<rdma_ucm_bind>();
  Bytes address = AsBytes(bind.addr);
  const auto native = Take<ucma::IbAddress>(address);
  CmId& id = Id(bind.id);
  if (native.family == AF_IB && native.gid.is_unspecified()) return id.BindToInfiniBand();
  id.Bind(CheckedAddress(bind.addr, bind.addr_size));
}

void CmChannel::ResolveAddr(Exchange& exchange) {
  const auto resolve = exchange.Read<rdma_ucm_resolve_addr>();
  RequireRoomForEvent();
  std::optional<SocketAddress> source;
  if (resolve.src_size != 0) source = CheckedAddress(resolve.src_addr, resolve.src_size);
  Id(resolve.id)
      .ResolveAddr(source, CheckedAddress(resolve.dst_addr, resolve.dst_size),
                   std::chrono::milliseconds(resolve.timeout_ms));
}

void CmChannel::Query(Exchange& exchange) {
  const auto query = exchange.Read<rdma_ucm_query>();
  const CmRoute route = Id(query.id).Route();
  switch (query.option) {
    case RDMA_USER_CM_QUERY_ADDR:
      return exchange.Respond(route.Addresses());
    case RDMA_USER_CM_QUERY_GID:
      return exchange.Respond(route.Gids());
    case RDMA_USER_CM_QUERY_PATH:
      return Append(exchange.response, route.PathRecords());
    case ucma::kQueryIbService:
      Refuse(ENODATA, "no service has been resolved");
    default:
      Refuse(ENOSYS, "unknown query");
  }
}

CmChannel::Events CmChannel::TakeEvents(const CmEventQueue::Key& key) {
  Events taken = events_.Take(key);
  UpdateNotification();
  // If a thread has already read the notification, one event is reserved for it. Otherwise its
  // rdma_get_cm_event would block, although poll had reported the channel readable.
  const bool awaited = events_.empty() && notified_ && !reserved_event_;
  if (awaited && !taken.empty()) {
    reserved_event_ = Report(taken.front());
    taken.pop_front();
    taken.splice(taken.end(), TakeEvents(key));  // A listener may just have posted another.
  }
  return taken;
}

rdma_ucm_event_resp CmChannel::Report(const Queued& queued) {
  queued.owner->OnEventRead(queued.event);
  if (queued.event.event == kConnectRequest) service_.FindId(queued.event.id)->MarkReported();
  return queued.event;
}

// Destroying a listener also destroys the ids of its unread CONNECT_REQUESTs.
uint32_t CmChannel::DestroyId(CmId& id) {
  for (const Queued& queued : TakeEvents(CmEventQueue::OwnedBy(id.number()))) {
    if (queued.event.event == kConnectRequest) DestroyId(*service_.FindId(queued.event.id));
  }
  const uint32_t reported = id.events_reported();
  ids_.erase(&id);
  service_.DestroyId(id);
  return reported;
}

void CmChannel::WithdrawRequest(CmId& id) {
  for (const Queued& queued : TakeEvents(CmEventQueue::Announcing(id.number()))) {
    queued.owner->OnRequestDequeued();
  }
  if (!id.is_reported()) DestroyId(id);
}

void CmChannel::SetOption(Exchange& exchange) {
  const auto option = exchange.Read<rdma_ucm_set_option>();
  CmId& id = Id(option.id);
  if (option.level == RDMA_OPTION_ID) return id.SetOption(option.optname, exchange.body);
  if (option.level != RDMA_OPTION_IB || option.optname != RDMA_OPTION_IB_PATH) {
    Refuse(ENOSYS, "unknown option");
  }
  id.SetPath(exchange.body);
}

void CmChannel::Accept(Exchange& exchange) {
  const auto accept = ReadCommand<rdma_ucm_accept>(exchange, offsetof(rdma_ucm_accept, ece));
  CmId& id = Id(accept.id);
  if (accept.conn_param.valid) id.SetUserHandle(accept.uid);
  id.SetEce(accept.ece);
  id.Accept(accept.conn_param);
}

void CmChannel::Join(Exchange& exchange, CmId& id, uint64_t user_handle, const SocketAddress& group,
                     uint16_t flags) {
  if (flags >= RDMA_MC_JOIN_FLAG_RESERVED) Refuse(EINVAL, "unknown join flags");
  const uint32_t number = service_.NewNumber();
  id.JoinMulticast(number, user_handle, group, flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER);
  exchange.Respond(rdma_ucm_create_id_resp{number});
}

void CmChannel::Leave(Exchange& exchange) {
  const uint32_t number = exchange.Read<rdma_ucm_destroy_id>().id;
  const auto found = service_.members().find(number);
  CmId* member = found != service_.members().end() ? found->second : nullptr;
  if (!ids_.contains(member)) Refuse(ENOENT, "no id of the channel has that membership");
  TakeEvents(CmEventQueue::Announcing(number));
  exchange.Respond(rdma_ucm_destroy_id_resp{member->LeaveMulticast(number)});
}

// Serves rdma_migrate_id. The id brings its unread events, and the ids of any requests among them.
void CmChannel::Migrate(Exchange& exchange) {
  CmId* id = service_.FindId(exchange.Read<rdma_ucm_migrate_id>().id);
  if (id == nullptr || !id->is_reported() || id->channel().secret_ != exchange.request.argument) {
    Refuse(ENOENT, "the old channel has no such id");
  }
  if (!has_room()) Refuse(ENOMEM, "the channel has too many ids or unread events");
  CmChannel& from = id->channel();
  const auto move_here = [&](CmId* moved) {
    from.ids_.erase(moved);
    ids_.insert(moved);
    moved->MoveTo(*this);
  };
  for (const Queued& queued : from.TakeEvents(CmEventQueue::OwnedBy(id->number()))) {
    if (queued.event.event == kConnectRequest) move_here(service_.FindId(queued.event.id));
    events_.Push(queued);
  }
  move_here(id);
  UpdateNotification();
  exchange.Respond(rdma_ucm_migrate_resp{id->events_reported()});
}

// Only this channel's listeners are asked, so no program can take a port from another.
void CmChannel::YieldTcpPort(const Binding& socket) {
  bool yielded = false;
  for (const CmId* id : ids_) {
    if (IwarpListener* listener = id->iwarp_listener()) yielded |= listener->YieldPort(socket);
  }
  if (!yielded) Refuse(EADDRINUSE, "no listener of the channel can give up that TCP port");
}

void CmChannel::RetakeTcpPort(const Binding& socket) {
  for (const CmId* id : ids_) {
    if (IwarpListener* listener = id->iwarp_listener()) listener->RetakePort(socket);
  }
}

void CmChannel::Post(CmId& owner, const rdma_ucm_event_resp& event) {
  events_.Push({&owner, event});
  UpdateNotification();
}

// Serves rdma_get_cm_event. The shim has just read the notification.
void CmChannel::GetEvent(Exchange& exchange) {
  notified_ = false;
  if (!reserved_event_ && events_.empty()) Refuse(EAGAIN, "the event was withdrawn");
  exchange.Respond(reserved_event_ ? *reserved_event_ : Report(events_.Pop()));
  reserved_event_.reset();
  UpdateNotification();
}

// If the byte cannot be taken back, a thread has read it, and its GetEvent is in flight.
void CmChannel::UpdateNotification() {
  char byte = 0;
  if (!events_.empty() && !notified_) {
    notified_ = send(daemon_end_.get(), &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
  } else if (events_.empty() && notified_) {
    notified_ = recv(client_end_.get(), &byte, 1, MSG_DONTWAIT) != 1;
  }
}

}  // namespace verbsd::daemon
