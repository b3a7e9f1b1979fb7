#include "daemon/cm/channel.h"
#include "daemon/cm/service.h"

// Which of librdmacm's calls a command serves, for the faults that make a call fail.
namespace verbsd::daemon {
namespace {

struct CmCall {
  uint32_t command;
  const char* name;
  size_t offset_of_id;
};

constexpr size_t kNoId = SIZE_MAX;
constexpr auto kCmCalls = std::to_array<CmCall>({
    {RDMA_USER_CM_CMD_CREATE_ID, "rdma_create_id", kNoId},
    {RDMA_USER_CM_CMD_BIND_IP, "rdma_bind_addr", offsetof(rdma_ucm_bind_ip, id)},
    {RDMA_USER_CM_CMD_BIND, "rdma_bind_addr", offsetof(rdma_ucm_bind, id)},
    {RDMA_USER_CM_CMD_RESOLVE_IP, "rdma_resolve_addr", offsetof(rdma_ucm_resolve_ip, id)},
    {RDMA_USER_CM_CMD_RESOLVE_ADDR, "rdma_resolve_addr", offsetof(rdma_ucm_resolve_addr, id)},
    {RDMA_USER_CM_CMD_RESOLVE_ROUTE, "rdma_resolve_route", offsetof(rdma_ucm_resolve_route, id)},
    {RDMA_USER_CM_CMD_LISTEN, "rdma_listen", offsetof(rdma_ucm_listen, id)},
    {RDMA_USER_CM_CMD_CONNECT, "rdma_connect", offsetof(rdma_ucm_connect, id)},
    {RDMA_USER_CM_CMD_ACCEPT, "rdma_accept", offsetof(rdma_ucm_accept, id)},
    {RDMA_USER_CM_CMD_REJECT, "rdma_reject", offsetof(rdma_ucm_reject, id)},
    {RDMA_USER_CM_CMD_DISCONNECT, "rdma_disconnect", offsetof(rdma_ucm_disconnect, id)},
    {RDMA_USER_CM_CMD_JOIN_IP_MCAST, "rdma_join_multicast", offsetof(rdma_ucm_join_ip_mcast, id)},
    {RDMA_USER_CM_CMD_JOIN_MCAST, "rdma_join_multicast", offsetof(rdma_ucm_join_mcast, id)},
});

// Returns zeros if the command is too short, which its handler then refuses.
template <Plain T>
T FieldAt(Bytes body, size_t offset) {
  if (offset > body.size() || body.size() - offset < sizeof(T)) return {};
  body = body.subspan(offset);
  return Take<T>(body);
}

// librdmacm makes some commands of its own: it tries AF_IB when it starts, and sends the RTU with
// an ACCEPT that has no parameters.
bool IsLibrarysOwn(uint32_t command, Bytes body) {
  switch (command) {
    case RDMA_USER_CM_CMD_CREATE_ID:
      return FieldAt<uint16_t>(body, offsetof(rdma_ucm_create_id, ps)) == RDMA_PS_IB;
    case RDMA_USER_CM_CMD_BIND:
      return FieldAt<sa_family_t>(body, offsetof(rdma_ucm_bind, addr)) == AF_IB;
    case RDMA_USER_CM_CMD_ACCEPT:
      return FieldAt<rdma_ucm_conn_param>(body, offsetof(rdma_ucm_accept, conn_param)).valid == 0;
    default:
      return false;
  }
}

}  // namespace

int CmChannel::ErrorOfCommand(uint32_t command, Bytes body) {
  if (std::exchange(repeats_command_, false) || service_.faults().empty()) return 0;
  const auto* call = std::ranges::find(kCmCalls, command, &CmCall::command);
  if (call == kCmCalls.end() || IsLibrarysOwn(command, body)) return 0;
  CmId* id = service_.FindId(FieldAt<uint32_t>(body, call->offset_of_id));
  Device* device = ids_.contains(id) ? id->local().device : nullptr;
  return service_.faults().ErrorOfCall(client_, device, call->name);
}

}  // namespace verbsd::daemon
