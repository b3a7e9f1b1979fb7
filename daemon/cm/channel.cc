#include "daemon/cm/channel.h"

#include "daemon/cm/event_types.h"
#include "daemon/cm/service.h"
#include "datapath/os/log.h"
#include "datapath/os/posix.h"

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
  exchange.borrowed_fds.push_back(client_end_.get());
}

CmChannel::~CmChannel() {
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
  if (exchange.request.call != abi::Call::kUcma) Refuse(EINVAL, "it is not for an event channel");
  const uint32_t command = exchange.Read<rdma_ucm_cmd_hdr>().cmd;
  try {
    Dispatch(command, exchange);
  } catch (const std::system_error& refusal) {
    Log(Severity::kDebug, "pid ", client_.pid, ": RDMA CM command ", command, ": ", refusal.what());
    throw;
  }
}

void CmChannel::Dispatch(uint32_t command, Exchange& exchange) {
  switch (command) {
    case RDMA_USER_CM_CMD_CREATE_ID:
      return CreateId(exchange);
    case RDMA_USER_CM_CMD_DESTROY_ID: {
      CmId& id = Id(exchange.Read<rdma_ucm_destroy_id>().id);
      return exchange.Respond(rdma_ucm_destroy_id_resp{DestroyId(id)});
    }
    case RDMA_USER_CM_CMD_BIND_IP: {
      const auto bind = exchange.Read<rdma_ucm_bind_ip>();
      return Id(bind.id).Bind(CheckedAddress(bind.addr));
    }
    case RDMA_USER_CM_CMD_RESOLVE_IP: {
      const auto resolve = exchange.Read<rdma_ucm_resolve_ip>();
      if (!has_room()) Refuse(ENOMEM, "the channel has too many unread events");
      return Id(resolve.id)
          .ResolveAddr(SocketAddress::From(resolve.src_addr), CheckedAddress(resolve.dst_addr),
                       std::chrono::milliseconds(resolve.timeout_ms));
    }
    case RDMA_USER_CM_CMD_RESOLVE_ROUTE:
      return Id(exchange.Read<rdma_ucm_resolve_route>().id).ResolveRoute();
    case RDMA_USER_CM_CMD_QUERY_ROUTE:
      return exchange.Respond(Id(exchange.Read<rdma_ucm_query>().id).QueryRoute());
    case RDMA_USER_CM_CMD_LISTEN: {
      const auto listen = exchange.Read<rdma_ucm_listen>();
      return Id(listen.id).Listen(listen.backlog);
    }
    case RDMA_USER_CM_CMD_CONNECT: {
      const auto connect = ReadCommand<rdma_ucm_connect>(exchange, offsetof(rdma_ucm_connect, ece));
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
    case RDMA_USER_CM_CMD_GET_EVENT:
      return GetEvent(exchange);
    case RDMA_USER_CM_CMD_SET_OPTION:
      return SetOption(exchange);
    case RDMA_USER_CM_CMD_NOTIFY: {
      const auto notify = exchange.Read<rdma_ucm_notify>();
      return Id(notify.id).Notify(notify.event);
    }
    case RDMA_USER_CM_CMD_JOIN_IP_MCAST:
      return Join(exchange);
    case RDMA_USER_CM_CMD_LEAVE_MCAST:
      return Leave(exchange);
    case RDMA_USER_CM_CMD_MIGRATE_ID:
      return Migrate(exchange);
    case RDMA_USER_CM_CMD_BIND:
      // librdmacm probes for AF_IB with this, and on failure uses only the commands above.
      Refuse(EAFNOSUPPORT, "there is no AF_IB");
    default:
      Refuse(EINVAL, "it is unknown, or only for AF_IB");
  }
}

CmId& CmChannel::Id(uint32_t number) const {
  CmId* id = service_.FindId(number);
  if (id == nullptr || &id->channel() != this || !id->is_reported()) {
    Refuse(ENOENT, "the channel has no id ", number);
  }
  return *id;
}

void CmChannel::CreateId(Exchange& exchange) {
  const auto create = exchange.Read<rdma_ucm_create_id>();
  const bool any_type = create.ps == RDMA_PS_IB;
  if (any_type
          ? create.qp_type != IBV_QPT_RC && create.qp_type != IBV_QPT_UD
          : create.ps != RDMA_PS_TCP && create.ps != RDMA_PS_UDP && create.ps != RDMA_PS_IPOIB) {
    Refuse(EINVAL, "unknown port space or QP type");
  }
  if (!has_room()) Refuse(ENOMEM, "the channel has too many ids or unread events");
  CmId& id = service_.CreateId(*this, create.ps,
                               any_type ? create.qp_type == IBV_QPT_UD : create.ps != RDMA_PS_TCP);
  id.SetUserHandle(create.uid);
  exchange.Respond(rdma_ucm_create_id_resp{id.number()});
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
  if (option.level != RDMA_OPTION_ID) Refuse(ENOSYS, "only an id has options");
  Id(option.id).SetOption(option.optname, exchange.body);
}

void CmChannel::Accept(Exchange& exchange) {
  const auto accept = ReadCommand<rdma_ucm_accept>(exchange, offsetof(rdma_ucm_accept, ece));
  CmId& id = Id(accept.id);
  if (accept.conn_param.valid) id.SetUserHandle(accept.uid);
  id.Accept(accept.conn_param);
}

void CmChannel::Join(Exchange& exchange) {
  const auto join = exchange.Read<rdma_ucm_join_ip_mcast>();
  const uint32_t number = service_.NewNumber();
  Id(join.id).JoinMulticast(number, join.uid, CheckedAddress(join.addr));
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
