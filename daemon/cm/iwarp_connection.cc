#include "daemon/cm/iwarp_connection.h"

#include "daemon/cm/channel.h"
#include "daemon/cm/service.h"
#include "daemon/control/capacity.h"
#include "verbs_shim/abi/cm_events.h"

namespace verbsd::daemon {
namespace {

using State = iwarp::Startup::State;

iwarp::ConnectParams TermsFrom(const rdma_ucm_conn_param& parameters) {
  return {.ird = parameters.responder_resources,
          .ord = parameters.initiator_depth,
          .private_data = {parameters.private_data,
                           parameters.private_data + parameters.private_data_len}};
}

// MPA allows 512 bytes of private data (RFC 5044 7.1.1), and librdmacm only 255.
rdma_ucm_conn_param ToAbi(const iwarp::ConnectParams& peer) {
  rdma_ucm_conn_param parameters{
      .private_data_len = static_cast<uint8_t>(std::min<size_t>(peer.private_data.size(), 255)),
      .responder_resources = static_cast<uint8_t>(peer.ord),
      .initiator_depth = static_cast<uint8_t>(peer.ird)};
  std::copy_n(peer.private_data.begin(), parameters.private_data_len, parameters.private_data);
  return parameters;
}

uint32_t EventFor(int error) {
  if (error == ECONNREFUSED || error == ECONNRESET) return kRejected;
  const bool unreachable = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH;
  return unreachable ? kUnreachable : kConnectError;
}

}  // namespace

IwarpConnection::IwarpConnection(CmId& owner, IwarpDevice& device, Dialer::Shared& dialers,
                                 const rdma_ucm_conn_param& parameters)
    : descriptor_(owner.channel().client().ChargeFor(Resource::kDescriptors)),
      qp_number_{parameters.qp_num} {
  SetId(owner);
  IdleQp(Pause(worker()));
  dialer_.emplace(owner, device, dialers, TermsFrom(parameters), [this] { OnDialled(); });
}

IwarpConnection::~IwarpConnection() {
  if (!connected_) return;
  const Pause pause(worker());
  if (datapath::IwarpQp* qp = ConnectedQp(pause)) pause->scheduler.TryToCatchUp(*qp);
  // Sending may have ended the connection.
  if (datapath::IwarpQp* qp = ConnectedQp(pause)) qp->state_machine().Fail();
}

datapath::Worker& IwarpConnection::worker() const {
  return id().local().device->workers().OfQp(qp_number_);
}

// The number comes from the client, and must not name another client's QP.
datapath::IwarpQp& IwarpConnection::IdleQp(const Pause& pause) const {
  auto* qp = dynamic_cast<datapath::IwarpQp*>(pause->scheduler.FindQp(qp_number_));
  const Client& client = id().channel().client();
  if (qp == nullptr || qp->context().device().id != id().local().device->id() ||
      qp->context().client().pid != client.pid || qp->context().client().uid != client.uid ||
      !qp->iwarp().is_idle()) {
    Refuse(EINVAL, "the process has no idle QP 0x", absl::Hex(ToInteger(qp_number_)),
           " on the id's device");
  }
  return *qp;
}

// Returns null once the QP has been destroyed, or has left this connection.
datapath::IwarpQp* IwarpConnection::ConnectedQp(const Pause& pause) const {
  auto* qp = dynamic_cast<datapath::IwarpQp*>(pause->scheduler.FindQp(qp_number_));
  return qp != nullptr && qp->cm_id() == id().number() ? qp : nullptr;
}

// Returns the QP if it is still connected afterwards.
datapath::IwarpQp* IwarpConnection::SendPostedWrs(const Pause& pause) const {
  if (datapath::IwarpQp* qp = ConnectedQp(pause)) pause->scheduler.CatchUp(*qp);
  return ConnectedQp(pause);
}

void IwarpConnection::CatchUp() {
  if (connected_) SendPostedWrs(Pause(worker()));
}

void IwarpConnection::OnDialled() {
  if (const auto error = dialer_->error()) return Fail(*error);
  iwarp::Startup& startup = dialer_->handshake().startup();
  const bool accepted = startup.state() == State::kAccepted;
  rdma_ucm_event_resp event =
      accepted ? id().NewEvent(kEstablished) : id().NewEvent(kRejected, -ECONNREFUSED);
  event.param.conn = ToAbi(startup.peer_params());
  if (accepted) {
    // The QP gets the stream even if we cannot meet the reply, to send Terminate (RFC 6581 9.3).
    if (startup.Negotiated().error) event = id().NewEvent(kConnectError, -EPROTO);
    try {
      PassStreamToQp(dialer_->handshake(), [&] { return startup.Negotiated(); });
    } catch (const std::system_error& failure) {
      return Fail({failure.code().value(), failure.what()});
    }
  } else {
    id().ReportRejection();
  }
  dialer_.reset();
  ended_ = event.event != kEstablished;
  id().Post(event);
}

std::optional<Evidence> IwarpConnection::DescribeWait() const {
  if (!dialer_ || !dialer_->has_handshake()) return std::nullopt;
  return dialer_->handshake().DescribeWait();
}

void IwarpConnection::Fail(const Dialer::Error& error) {
  const uint32_t event = EventFor(error.number);
  datapath::Incident incident = id().NewIncident(Cause::kIncompatible, error.why);
  if (error.number == ECONNREFUSED) {
    incident = id().NewIncident(Cause::kNoListener, "nothing listens on that TCP port");
    incident.remedy =
        "start the server first; a verbsd server that binds an address listens on iWARP only "
        "under `verbsctl run --device iwarp_IF`";
  } else if (error.number == ECONNRESET) {
    incident.remedy = "check that what has that TCP port is an iWARP listener, and see its log";
  } else if (error.number == EACCES || error.number == EPERM) {
    incident = id().NewIncident(Cause::kProhibited);
  } else if (error.number != EPROTO) {
    incident.cause = IsShortage(error.number) ? Cause::kLimit : Cause::kMisuse;
  }
  incident.event = event == kRejected ? "REJECTED" : "CONNECT_ERROR";
  event == kUnreachable ? id().ReportTimeout(error.evidence) : id().Report(std::move(incident));
  dialer_.reset();
  ended_ = true;
  id().Post(id().NewEvent(event, -error.number));
}

void IwarpConnection::PassStreamToQp(Handshake& handshake, auto agree) {
  const Pause pause(worker());
  datapath::IwarpQp& qp = IdleQp(pause);
  const iwarp::NegotiatedParams agreement = agree();
  const SocketAddress peer = id().destination();
  qp.Connect(handshake.TakeStream(), agreement, id().local().gid, peer.ip, peer.port,
             {id().number(), &id().service().disconnected_ids()});
  connected_ = true;
}

// The pause also waits for the QP to flush its WRs, so that the event follows their completions.
void IwarpConnection::OnQpDisconnected() {
  if (!connected_ || ConnectedQp(Pause(worker())) != nullptr) return;
  if (std::exchange(ended_, true)) return;
  disconnect_notice().Post(id(), qp_number_, id().NewEvent(kDisconnected));
}

bool IwarpConnection::is_requested() const {
  return handshake_ && handshake_->startup().state() == State::kRequested;
}

void IwarpConnection::DescribeRequest(rdma_ucm_event_resp& event) const {
  event.param.conn = ToAbi(handshake_->startup().peer_params());
}

void IwarpConnection::Accept(const rdma_ucm_conn_param& parameters) {
  id().Require(is_requested());
  qp_number_ = wire::QpNumber{parameters.qp_num};
  PassStreamToQp(*handshake_, [&] { return handshake_->startup().Accept(TermsFrom(parameters)); });
  handshake_.reset();
  id().Post(id().NewEvent(kEstablished));
}

void IwarpConnection::Reject(uint8_t /*reason*/, Bytes private_data) {
  id().Require(is_requested());
  handshake_->startup().Reject(private_data);
  handshake_.reset();
}

void IwarpConnection::Disconnect() {
  if (!connected_) return id().Require(ended_);
  disconnect_notice().Hurry();
  const Pause pause(worker());
  if (datapath::IwarpQp* qp = SendPostedWrs(pause)) qp->iwarp().Close();
}

}  // namespace verbsd::daemon
