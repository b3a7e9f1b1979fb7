#include "daemon/cm/roce_connection.h"

#include "daemon/cm/channel.h"
#include "daemon/cm/service.h"
#include "daemon/uverbs/attributes.h"
#include "protocol/verbs/qp_attributes.h"
#include "verbs_shim/abi/cm_events.h"

namespace verbsd::daemon {
namespace {

using roce::cm::Terms;

template <typename Message>
constexpr size_t kDataSize = sizeof(Message::private_data);

// Linux's iboe_get_mtu leaves room for more headers than we do, and its CM takes a REQ's MTU
// unchecked. So it is the peer's program that fails, and it gives no reason.
std::optional<std::string> RemedyForLinuxMtu(const Device& device, const roce::cm::Path& path) {
  constexpr uint32_t kLinuxOverhead = 96;
  const uint32_t mtu = verbs::MtuBytes(path.mtu), link_mtu = device.interface().state().mtu;
  if (link_mtu >= mtu + kLinuxOverhead) return std::nullopt;
  return absl::StrCat("Linux refuses a path MTU of ", mtu, " at an interface MTU of ", link_mtu,
                      ", so if the peer is not verbsd, give both interfaces an MTU of ",
                      mtu + kLinuxOverhead);
}

// SIDR has statuses in place of reject reasons.
wire::RejectReason RejectReasonOf(const roce::cm::Event& event) {
  using enum wire::RejectReason;
  if (event.kind == roce::cm::Event::Kind::kRejected) {
    return static_cast<wire::RejectReason>(event.status);
  }
  return event.status == static_cast<int>(wire::SidrStatus::kRejected) ? kConsumer
                                                                       : kInvalidServiceId;
}

wire::QpNumber QpNumberOf(const rdma_ucm_conn_param& parameters) {
  return wire::QpNumber{parameters.qp_num & wire::kQpNumberMask};
}

Terms TermsFrom(const CmId& id, const rdma_ucm_conn_param& parameters, Bytes prefix, size_t room) {
  if (prefix.size() + parameters.private_data_len > room) {
    Refuse(EINVAL, "there is room for ", room - prefix.size(), " bytes of private data");
  }
  Terms terms{.qp = QpNumberOf(parameters),
              .qkey = kUdpQkey,
              .responder_resources = parameters.responder_resources,
              .initiator_depth = parameters.initiator_depth,
              .retry_count = parameters.retry_count,
              .rnr_retry_count = parameters.rnr_retry_count,
              .flow_control = parameters.flow_control != 0,
              .srq = parameters.srq != 0,
              .ece = id.ece(),
              .private_data = {prefix.begin(), prefix.end()}};
  std::copy_n(parameters.private_data, parameters.private_data_len,
              std::back_inserter(terms.private_data));
  return terms;
}

// If a REQ names a connected QP, the peer treats that connection as stale and ends it. So the QP
// must not be another user's. It need not exist, since some programs connect without one.
void CheckQpOwner(const CmId& id, const rdma_ucm_conn_param& parameters) {
  const wire::QpNumber number = QpNumberOf(parameters);
  const Pause pause(id.local().device->workers().OfQp(number));
  const datapath::Qp* qp = pause->scheduler.FindQp(number);
  if (qp != nullptr && qp->context().client().uid != id.channel().client().uid) {
    Refuse(EINVAL, "QP 0x", absl::Hex(ToInteger(number)), " is another user's");
  }
}

}  // namespace

RoceConnection::RoceConnection(CmId& owner, roce::cm::Manager& manager, const roce::cm::Path& path,
                               const rdma_ucm_conn_param& parameters)
    : peer_(path.flow.destination), qp_number_(QpNumberOf(parameters)) {
  SetId(owner);
  CheckQpOwner(owner, parameters);
  const auto header =
      wire::IpCmHeader::For(owner.local().ip, owner.source().port, owner.destination().ip);
  const Terms terms = TermsFrom(owner, parameters, AsBytes(header),
                                owner.datagram() ? kDataSize<wire::SidrReq> : kDataSize<wire::Req>);
  connection_ = &manager.Connect(Now(), *this, owner.service_id(), path, terms, owner.qp_type());
}

void RoceConnection::WithQp(auto action) const {
  const Pause pause(id().local().device->workers().OfQp(qp_number_));
  datapath::Qp* qp = pause->scheduler.FindQp(qp_number_);
  // An XRC target has no WRs, and may be in the context of another process.
  if (qp == nullptr || qp->context().is_closed() || qp->spec().type == IBV_QPT_XRC_RECV) return;
  action(pause, *qp);
}

RoceConnection::~RoceConnection() {
  if (is_established()) {
    WithQp([](const Pause& pause, datapath::Qp& qp) {
      pause->scheduler.TryToCatchUp(qp);
      qp.HurryDelayed();
    });
  }
  connection_->Release(Now());
}

// The peer stops its QP when it gets the DREQ, so the WRs already posted must be sent first.
void RoceConnection::CatchUp() {
  if (!is_established()) return;
  WithQp([](const Pause& pause, datapath::Qp& qp) {
    pause->scheduler.CatchUp(qp);
    qp.HurryDelayed();
  });
}

bool RoceConnection::Loses(verbs::Direction direction) {
  return id().service().faults().Loses(id().channel().client(), *id().local().device, peer_,
                                       direction);
}

void RoceConnection::AddQpAttributes(ibv_qp_attr& attributes, unsigned& mask) const {
  if (connection_->datagram()) return;
  const ibv_qp_state state = attributes.qp_state;
  mask = connection_->QpAttributes(state, attributes);
  attributes.qp_state = state;
  attributes.ah_attr = id().AddressVectorOf(connection_->path().flow);
  attributes.timeout = id().ack_timeout().value_or(attributes.timeout);
}

void RoceConnection::DescribeRequest(rdma_ucm_event_resp& event) const {
  const Terms& terms = connection_->peer_terms();
  Describe(terms, Bytes(terms.private_data).subspan(sizeof(wire::IpCmHeader)), event);
}

void RoceConnection::Accept(const rdma_ucm_conn_param& parameters) {
  CheckQpOwner(id(), parameters);
  qp_number_ = QpNumberOf(parameters);
  const size_t room = connection_->datagram() ? kDataSize<wire::SidrRep> : kDataSize<wire::Rep>;
  connection_->Accept(Now(), TermsFrom(id(), parameters, {}, room));
}

void RoceConnection::Reject(uint8_t reason, Bytes private_data) {
  if (private_data.size() >
      (connection_->datagram() ? kDataSize<wire::SidrRep> : kDataSize<wire::Rej>)) {
    Refuse(EINVAL, "there is too much private data");
  }
  connection_->Reject(Now(), static_cast<wire::RejectReason>(reason), private_data);
}

void RoceConnection::Disconnect() {
  CatchUp();
  connection_->Disconnect(Now());
  disconnect_notice().Hurry();
}

void RoceConnection::Establish() {
  if (is_established()) Refuse(EISCONN, "it is established already");
  connection_->Establish();
}

void RoceConnection::Describe(const Terms& terms, Bytes private_data,
                              rdma_ucm_event_resp& event) const {
  const auto attach_data = [&](auto& parameters) {
    parameters.private_data_len = static_cast<uint8_t>(private_data.size());
    std::ranges::copy(private_data, parameters.private_data);
  };
  if (connection_->datagram()) {
    event.param.ud = {.qp_num = ToInteger(terms.qp),
                      .qkey = terms.qkey,
                      .ah_attr = ToAbi(id().AddressVectorOf(connection_->path().flow))};
    return attach_data(event.param.ud);
  }
  event.param.conn = {.qp_num = ToInteger(terms.qp),
                      .srq = terms.srq,
                      .responder_resources = terms.responder_resources,
                      .initiator_depth = terms.initiator_depth,
                      .flow_control = terms.flow_control,
                      .retry_count = terms.retry_count,
                      .rnr_retry_count = terms.rnr_retry_count};
  event.ece = {terms.ece.vendor_id, terms.ece.options};
  attach_data(event.param.conn);
}

std::optional<Evidence> RoceConnection::DescribeWait() const {
  using enum roce::cm::Connection::State;
  if (connection_->state() != kReqSent && connection_->state() != kRepSent) return std::nullopt;
  return connection_->DescribeWait();
}

void RoceConnection::ReportFailure(const roce::cm::Event& event) const {
  using enum wire::RejectReason;
  if (event.status == -ETIMEDOUT) return id().ReportTimeout(connection_->DescribeWait());
  datapath::Incident incident = id().NewIncident(Cause::kIncompatible);
  switch (RejectReasonOf(event)) {
    case kConsumer:
    case kVendorOption:
      incident.remedy = RemedyForLinuxMtu(*id().local().device, connection_->path());
      if (!incident.remedy) return id().ReportRejection();
      incident.cause = Cause::kRejected;
      break;
    case kInvalidServiceId:
      incident.cause = Cause::kNoListener;
      break;
    case kTimeout:
    case kInvalidCommunicationId:
      incident.cause = Cause::kPeerClosed;
      if (!id().is_overdue()) incident.severity = Severity::kInfo;
      break;
    case kStaleConnection:
      incident.finding = "the peer still had a connection to this QP, and has ended it";
      incident.remedy = "connect again";
      break;
    default:
      incident.finding = "the peer's CM does not accept its parameters";
  }
  incident.event =
      absl::StrCat(event.kind == roce::cm::Event::Kind::kRejected ? "REJECTED" : "UNREACHABLE",
                   " (status ", event.status, ")");
  id().Report(std::move(incident));
}

void RoceConnection::OnEvent(const roce::cm::Event& event) {
  static constexpr std::array kTypes{kConnectResponse, kEstablished,  kRejected,
                                     kUnreachable,     kDisconnected, kTimeWaitExit};
  auto response = id().NewEvent(kTypes[static_cast<size_t>(event.kind)], event.status);
  Describe(event.terms, event.terms.private_data, response);
  if (response.event == kRejected || response.event == kUnreachable) ReportFailure(event);
  if (response.event == kDisconnected) {
    if (!id().service().faults().empty()) {
      WithQp([](const Pause&, datapath::Qp& qp) { qp.HurryDelayed(); });
    }
    return disconnect_notice().Post(id(), qp_number_, response);
  }
  if (response.event == kTimeWaitExit) disconnect_notice().Hurry();
  id().Post(response);
}

}  // namespace verbsd::daemon
