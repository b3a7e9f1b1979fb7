#include "daemon/cm/channel.h"
#include "daemon/cm/event_types.h"
#include "daemon/cm/id.h"
#include "daemon/cm/service.h"
#include "daemon/uverbs/attributes.h"

// An id's connection: between the ucma ABI and the connection manager.
namespace verbsd::daemon {
namespace {

using roce::cm::Connection;
using roce::cm::Terms;

template <typename Message>
constexpr size_t kRoom = sizeof(Message::private_data);

Terms TermsFrom(const rdma_ucm_conn_param& parameters, Bytes prefix, size_t room) {
  if (prefix.size() + parameters.private_data_len > room) {
    Refuse(EINVAL, "there is room for ", room - prefix.size(), " bytes of private data");
  }
  if (std::max(parameters.responder_resources, parameters.initiator_depth) >
      verbs::kMaxReadsAndAtomics) {
    Refuse(EINVAL, "a QP has at most ", verbs::kMaxReadsAndAtomics,
           " READs and atomics outstanding");
  }
  Terms terms{.qp = parameters.qp_num & wire::kMulticastQp,
              .qkey = kUdpQkey,
              .responder_resources = parameters.responder_resources,
              .initiator_depth = parameters.initiator_depth,
              .retry_count = parameters.retry_count,
              .rnr_retry_count = parameters.rnr_retry_count,
              .flow_control = parameters.flow_control != 0,
              .srq = parameters.srq != 0,
              .private_data = {prefix.begin(), prefix.end()}};
  std::copy_n(parameters.private_data, parameters.private_data_len,
              std::back_inserter(terms.private_data));
  return terms;
}

uint32_t EventType(roce::cm::Event::Kind kind) {
  static constexpr std::array kTypes{kConnectResponse, kEstablished,  kRejected,
                                     kUnreachable,     kDisconnected, kTimeWaitExit};
  return kTypes[static_cast<size_t>(kind)];
}

}  // namespace

Connection& CmId::connection() const {
  Require(connection_ != nullptr);
  return *connection_;
}

void CmId::Connect(const rdma_ucm_conn_param& parameters) {
  Require(state_ == State::kRouteResolved && parameters.valid);
  const SocketAddress& peer = peer_.value();
  if (peer.ip.is_multicast()) Refuse(EINVAL, "a group is joined, not connected to");
  const auto header = wire::IpCmHeader::For(local_.ip, binding_.address.port, peer.ip);
  const Terms terms =
      TermsFrom(parameters, AsBytes(header), datagram_ ? kRoom<wire::SidrReq> : kRoom<wire::Req>);
  path_.ack_timeout = ack_timeout_.value_or(path_.ack_timeout);
  const uint64_t service_id = Binding{.space = binding_.space, .address = peer}.service_id();
  connection_ =
      &service_.manager(*local_.device).Connect(Now(), *this, service_id, path_, terms, datagram_);
  state_ = State::kConnected;
}

CmId& CmId::Spawn(const LocalAddress& local, const SocketAddress& peer, Connection& connection) {
  CmId& child = service_.CreateId(*channel_, binding_.space, datagram_);
  child.announced_ = false;
  child.state_ = State::kConnected;
  child.binding_.address = {local.ip, binding_.address.port};
  child.local_ = local;
  child.peer_ = peer;
  child.ack_timeout_ = ack_timeout_;
  child.connection_ = &connection;

  rdma_ucm_event_resp event = NewEvent(kConnectRequest);
  event.id = child.number_;
  const Terms& terms = connection.peer_terms();
  child.Describe(terms, Bytes(terms.private_data).subspan(sizeof(wire::IpCmHeader)), event);
  ++unreported_requests_;
  channel_->Post(*this, event);
  return child;
}

// Without parameters, this is the active end saying that its QP is ready.
void CmId::Accept(const rdma_ucm_conn_param& parameters) {
  if (!parameters.valid) return Require(connection().Confirm());
  const size_t room = datagram_ ? kRoom<wire::SidrRep> : kRoom<wire::Rep>;
  Require(connection().Accept(Now(), TermsFrom(parameters, {}, room)));
}

void CmId::Reject(uint8_t reason, Bytes private_data) {
  if (private_data.size() > (datagram_ ? kRoom<wire::SidrRep> : kRoom<wire::Rej>)) {
    Refuse(EINVAL, "there is too much private data");
  }
  const auto why =
      reason == 0 ? wire::RejectReason::kConsumer : static_cast<wire::RejectReason>(reason);
  Require(connection().Reject(Now(), why, private_data));
}

void CmId::Disconnect() { Require(connection().Disconnect(Now())); }

void CmId::Notify(uint32_t event) {
  if (event != IBV_EVENT_COMM_EST) Refuse(EINVAL, "only IBV_EVENT_COMM_EST means anything here");
  if (connection().state() == Connection::State::kEstablished)
    Refuse(EISCONN, "it is established already");
  Require(connection().Establish());
}

ib_uverbs_qp_attr CmId::QpAttributes(uint32_t state) const {
  Require(local_.device != nullptr && state <= IBV_QPS_ERR);
  ibv_qp_attr attributes{.qkey = kUdpQkey, .port_num = verbs::kPortNumber};
  unsigned mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
                  (datagram_ ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS);
  if (connection_ != nullptr && !datagram_) {
    mask = connection_->QpAttributes(static_cast<ibv_qp_state>(state), attributes);
    Require(mask != 0);
    attributes.ah_attr = AddressVectorOf(connection_->path().flow);
    attributes.timeout = ack_timeout_.value_or(attributes.timeout);
  }
  attributes.qp_state = static_cast<ibv_qp_state>(state);
  return ToAbi(attributes, mask);
}

void CmId::Describe(const Terms& terms, Bytes private_data, rdma_ucm_event_resp& event) const {
  const auto attach_data = [&](auto& parameters) {
    parameters.private_data_len = static_cast<uint8_t>(private_data.size());
    std::ranges::copy(private_data, parameters.private_data);
  };
  if (datagram_) {
    event.param.ud = {.qp_num = terms.qp,
                      .qkey = terms.qkey,
                      .ah_attr = ToAbi(AddressVectorOf(connection_->path().flow))};
    return attach_data(event.param.ud);
  }
  event.param.conn = {.qp_num = terms.qp,
                      .srq = terms.srq,
                      .responder_resources = terms.responder_resources,
                      .initiator_depth = terms.initiator_depth,
                      .flow_control = terms.flow_control,
                      .retry_count = terms.retry_count,
                      .rnr_retry_count = terms.rnr_retry_count};
  attach_data(event.param.conn);
}

void CmId::OnEvent(const roce::cm::Event& event) {
  if (user_handle_ == 0) return;
  rdma_ucm_event_resp response = NewEvent(EventType(event.kind), event.status);
  Describe(event.terms, event.terms.private_data, response);
  channel_->Post(*this, response);
}

}  // namespace verbsd::daemon
