#include "daemon/cm/channel.h"
#include "daemon/cm/event_types.h"
#include "daemon/cm/service.h"
#include "daemon/uverbs/attributes.h"

// The verbs of an id that has a connection, on either transport.
namespace verbsd::daemon {
namespace {

void CheckDepths(const rdma_ucm_conn_param& parameters) {
  if (std::max(parameters.responder_resources, parameters.initiator_depth) >
      verbs::kMaxReadsAndAtomics) {
    Refuse(EINVAL, "a QP has at most ", verbs::kMaxReadsAndAtomics,
           " READs and atomics outstanding");
  }
}

}  // namespace

CmConnection& CmId::connection() const {
  Require(connection_ != nullptr);
  return *connection_;
}

void CmId::Connect(const rdma_ucm_conn_param& parameters) {
  Require(state_ == State::kRouteResolved && parameters.valid);
  CheckDepths(parameters);
  if (destination().ip.is_multicast()) Refuse(EINVAL, "a group is joined, not connected to");
  path_.ack_timeout = ack_timeout_.value_or(path_.ack_timeout);
  connection_ = service_.AgentOf(*local_.device).Connect(*this, path_, parameters);
  state_ = State::kHasConnection;
  local_.device->Count(DeviceCounter::kCmConnects);
}

void CmId::Spawn(const LocalAddress& local, const SocketAddress& peer,
                 std::unique_ptr<CmConnection> connection, Charge half_open) {
  CmId& child = service_.CreateId(*channel_, binding_.space, datagram_);
  local.device->Count(DeviceCounter::kCmRequests);
  child.half_open_ = std::move(half_open);
  child.announced_ = false;
  child.state_ = State::kHasConnection;
  child.binding_.address = {local.ip, binding_.address.port};
  child.local_ = local;
  child.peer_ = peer;
  child.ack_timeout_ = ack_timeout_;
  child.connection_ = std::move(connection);
  child.connection_->BelongTo(child);

  rdma_ucm_event_resp event = NewEvent(kConnectRequest);
  event.id = child.number_;
  child.connection_->DescribeRequest(event);
  ++unreported_requests_;
  channel_->Post(*this, event);
}

// Without parameters, this is the active end saying that its QP is ready.
void CmId::Accept(const rdma_ucm_conn_param& parameters) {
  if (!parameters.valid) return connection().Confirm();
  CheckDepths(parameters);
  connection().Accept(parameters);
  if (datagram_) NoteOutcome(kEstablished);
}

void CmId::Reject(uint8_t reason, Bytes private_data) {
  connection().Reject(reason, private_data);
  outcome_ = "REJECTED";
  half_open_ = {};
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

}  // namespace verbsd::daemon
