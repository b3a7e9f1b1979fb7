#include "verbs_shim/verbs/cm_ledger.h"

#include "verbs_shim/abi/cm_events.h"

namespace verbsd::shim {
namespace {

// As in CmChannel::Forward, the value of an option follows the command.
template <typename Body>
int Replay(Connection& connection, uint32_t code, const Body& body, uint64_t argument = 0,
           std::span<const uint8_t> value = {}) {
  const rdma_ucm_cmd_hdr header{.cmd = code, .in = sizeof body};
  std::array<uint8_t, sizeof header + sizeof body + sizeof(uint32_t)> bytes{};
  auto end = bytes.begin();
  for (const auto part : {BytesOf(header), BytesOf(body), value}) {
    end = std::ranges::copy(part, end).out;
  }
  ReplyMessage reply;
  return connection.Call({.call = abi::Call::kUcma, .argument = argument}, {bytes.begin(), end},
                         reply);
}

}  // namespace

CmLedger::~CmLedger() {
  ids_.clear_and_dispose([](const Id* id) { delete id; });
}

CmLedger::Id* CmLedger::Find(uint32_t number) {
  const auto found = ids_.find(number);
  return found != ids_.end() ? &*found : nullptr;
}

uint64_t CmLedger::UserHandleOf(uint32_t number) {
  const Id* id = Find(number);
  return id != nullptr ? id->creation.uid : 0;
}

// Without memory the id still works, but it gets no event if the daemon dies.
void CmLedger::Add(uint32_t number, const rdma_ucm_create_id& creation, State state) {
  Destroy(number);
  auto* id = new Id;
  if (id == nullptr) return;
  id->number = number;
  id->creation = creation;
  id->state = state;
  ids_.insert(*id);
}

void CmLedger::Record(const CmCommand& command, std::span<const uint8_t> response) {
  switch (command.code()) {
    case RDMA_USER_CM_CMD_CREATE_ID:
      return Add(Load<rdma_ucm_create_id_resp>(response).id, command.body<rdma_ucm_create_id>(),
                 State::kWithoutDevice);
    case RDMA_USER_CM_CMD_GET_EVENT:
      return RecordEvent(Load<rdma_ucm_event_resp>(response));
    case RDMA_USER_CM_CMD_SET_OPTION: {
      const auto option = command.body<rdma_ucm_set_option>();
      Id* id = option.level == RDMA_OPTION_ID ? Find(option.id) : nullptr;
      if (id == nullptr || option.optname >= id->options.size()) return;
      id->options[option.optname] = {std::min<uint32_t>(option.optlen, sizeof(uint32_t)),
                                     command.body<uint32_t>(sizeof option)};
      return;
    }
    // librdmacm makes one of these queries after it binds or listens.
    case RDMA_USER_CM_CMD_QUERY_ROUTE: {
      const auto route = Load<rdma_ucm_query_route_resp>(response);
      return RecordBinding(command.body<rdma_ucm_query>().id, route.src_addr, route.node_guid != 0);
    }
    case RDMA_USER_CM_CMD_QUERY: {
      const auto query = command.body<rdma_ucm_query>();
      if (query.option != RDMA_USER_CM_QUERY_ADDR) return;
      const auto route = Load<rdma_ucm_query_addr_resp>(response);
      return RecordBinding(query.id, Load<sockaddr_in6>(BytesOf(route.src_addr)),
                           route.node_guid != 0);
    }
    case RDMA_USER_CM_CMD_RESOLVE_IP:
      return RecordBinding(command.body<rdma_ucm_resolve_ip>().id, {}, true);
    case RDMA_USER_CM_CMD_RESOLVE_ADDR:
      return RecordBinding(command.body<rdma_ucm_resolve_addr>().id, {}, true);
    case RDMA_USER_CM_CMD_LISTEN: {
      const auto listen = command.body<rdma_ucm_listen>();
      if (Id* id = Find(listen.id)) id->backlog = listen.backlog;
      return;
    }
    case RDMA_USER_CM_CMD_ACCEPT: {
      const auto accept = command.body<rdma_ucm_accept>();
      if (Id* id = Find(accept.id); id && accept.conn_param.valid) id->creation.uid = accept.uid;
      return;
    }
    default:
      return;
  }
}

void CmLedger::RecordBinding(uint32_t number, const sockaddr_in6& address, bool has_device) {
  Id* id = Find(number);
  if (id == nullptr || id->state != State::kWithoutDevice) return;
  id->address = address;
  if (has_device) id->state = State::kOnDevice;
}

// A request counts against its listener, which is among the oldest ids and so is soon found.
void CmLedger::RecordEvent(const rdma_ucm_event_resp& event) {
  if (event.event == kMulticastJoin || event.event == kMulticastError) return;
  const auto owner =
      event.event == kConnectRequest
          ? std::ranges::find(ids_, event.uid, [](Id& id) { return id.creation.uid; })
          : ids_.find(event.id);
  if (owner != ids_.end()) {
    ++owner->events_reported;
    if (event.event == kDeviceRemoval) owner->state = State::kRemoved;
  }
  if (event.event == kConnectRequest) Add(event.id, {}, State::kOnDevice);
}

bool CmLedger::IsRemoved(uint32_t number) {
  const Id* id = Find(number);
  return id != nullptr && id->has_lost_a_daemon && id->state >= State::kRemovalUnread;
}

void CmLedger::MoveTo(CmLedger& other, uint32_t number) {
  Id* id = Find(number);
  if (id == nullptr || &other == this) return;
  ids_.erase(ids_.iterator_to(*id));
  other.Destroy(number);
  other.ids_.insert(*id);
}

std::optional<uint32_t> CmLedger::Destroy(uint32_t number) {
  const Id* id = Find(number);
  if (id == nullptr) return std::nullopt;
  if (id->state == State::kRemovalUnread) --unread_removals_;
  const auto reported = id->has_lost_a_daemon ? std::optional(id->events_reported) : std::nullopt;
  ids_.erase(ids_.iterator_to(*id));
  delete id;
  return reported;
}

// As in Linux, a request that the program has not yet accepted gets no event.
void CmLedger::MarkRemoved(Id& id) {
  id.state = id.creation.uid != 0 ? State::kRemovalUnread : State::kRemoved;
  if (id.state == State::kRemovalUnread) ++unread_removals_;
  last_removal_ = 0;
}

void CmLedger::OnDaemonLost() {
  for (Id& id : ids_) {
    id.has_lost_a_daemon = true;
    if (id.state == State::kOnDevice) MarkRemoved(id);
  }
}

void CmLedger::Restore(Connection& connection) {
  for (Id& id : ids_) {
    if (id.state != State::kWithoutDevice) continue;
    if (Recreate(connection, id) != 0 && !connection.lost()) MarkRemoved(id);
  }
}

int CmLedger::Recreate(Connection& connection, const Id& id) {
  int error = Replay(connection, RDMA_USER_CM_CMD_CREATE_ID, id.creation, id.number);
  for (uint32_t name = 0; name < id.options.size() && error == 0; ++name) {
    const Option& option = id.options[name];
    if (option.size == 0) continue;
    error = Replay(connection, RDMA_USER_CM_CMD_SET_OPTION,
                   rdma_ucm_set_option{0, id.number, RDMA_OPTION_ID, name, option.size}, 0,
                   BytesOf(option.value).first(option.size));
  }
  if (error == 0 && id.address.sin6_port != 0) {
    error =
        Replay(connection, RDMA_USER_CM_CMD_BIND_IP, rdma_ucm_bind_ip{0, id.address, id.number});
  }
  if (error != 0 || !id.backlog) return error;
  return Replay(connection, RDMA_USER_CM_CMD_LISTEN, rdma_ucm_listen{id.number, *id.backlog});
}

bool CmLedger::has_listeners() const {
  return std::ranges::any_of(
      ids_, [](const Id& id) { return id.state == State::kWithoutDevice && id.backlog; });
}

rdma_ucm_event_resp CmLedger::TakeRemovalEvent() {
  Id& id = *std::ranges::find(ids_.lower_bound(last_removal_), ids_.end(), State::kRemovalUnread,
                              &Id::state);
  id.state = State::kRemoved;
  ++id.events_reported;
  --unread_removals_;
  last_removal_ = id.number;
  return {.uid = id.creation.uid, .id = id.number, .event = kDeviceRemoval};
}

}  // namespace verbsd::shim
