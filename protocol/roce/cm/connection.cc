#include "protocol/roce/cm/connection.h"

#include <cerrno>

#include "protocol/assert.h"
#include "protocol/failure.h"
#include "protocol/roce/cm/manager.h"
#include "protocol/roce/cm/messages.h"
#include "protocol/verbs/work_request.h"
#include "protocol/wire/bth.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce::cm {
namespace {

using enum Connection::State;
using Kind = Event::Kind;
using wire::CmAttribute;
using wire::CmSubject;
using wire::RejectReason;

// Departure from IBTA 12.7.4: Ethernet loses packets, so the first retry comes after 268 ms, and
// the interval doubles until it reaches the CM response timeout.
constexpr unsigned kFirstTimeout = 16;
constexpr uint8_t kServiceTimeout = 24;
// Departure from IBTA 12.9.8.4: the period is fixed, as no SA gives RoCE a packet lifetime.
constexpr Duration kTimeWaitPeriod = IbTimeout(18);

void Require(bool allowed) {
  if (!allowed) Refuse(EINVAL, "the connection is in the wrong state");
}

Duration RetryInterval(unsigned retries) {
  return IbTimeout(std::min<unsigned>(kFirstTimeout + retries, kResponseTimeout));
}

// The ACK timeout covers the round trip and the responder's delay (IBTA 12.7.34). All three are
// powers of two, so the sum is the larger one, or twice that if the other is at least half of it.
uint8_t AddAckDelay(uint8_t round_trip, uint8_t delay) {
  const auto [smaller, larger] = std::minmax(round_trip, delay);
  return Byte(std::min(larger + unsigned{larger - smaller <= 1}, kMaxTimeout));
}

// Returns the attributes that a QP of this type takes on entering RTR or RTS (IBTA 11.2.4.2).
unsigned MaskFor(ibv_qp_type type, ibv_qp_state state) {
  const bool responds = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
  const bool requests = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
  if (state == IBV_QPS_RTR) {
    const unsigned mask =
        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    return responds ? mask | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : mask;
  }
  unsigned mask = IBV_QP_STATE | IBV_QP_SQ_PSN;
  if (requests || responds) mask |= IBV_QP_TIMEOUT;
  if (requests) mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  return mask;
}

}  // namespace

Connection::Connection(Manager& manager, uint32_t local_id, uint64_t service_id, const Path& path,
                       ibv_qp_type qp_type)
    : manager_(manager),
      local_id_(local_id),
      service_id_(service_id),
      qp_type_(qp_type),
      path_(path),
      transaction_(uint64_t{manager.host_.Random()} << 32 | local_id),
      receive_psn_(manager.host_.Random() & wire::kPsnMask) {}

void Connection::Transmit(const wire::Mad& mad) {
  if (!IsLost(verbs::Direction::kOut)) manager_.host_.Send(path_.flow, mad);
}

void Connection::Send(const auto& message, uint32_t modifier) {
  last_sent_ = wire::Mad::Of(transaction_, message, modifier);
  Transmit(last_sent_);
}

void Connection::SendUntilAnswered(Time now, State state, const auto& message, uint32_t modifier) {
  first_sent_at_ = now;
  peer_has_repeated_ = false;
  retries_ = 0;
  extended_until_.reset();
  Enter(state, now + RetryInterval(0));
  Send(message, modifier);
}

void Connection::SendMra(CmSubject subject) {
  Transmit(wire::Mad::Of(transaction_, wire::Mra{ids(), subject, kServiceTimeout << 3}));
}

void Connection::Enter(State state, Time deadline) {
  VERBSD_ASSERT(!datagram() || state <= kReqReceived || state >= kTimeWait);
  state_ = state;
  was_established_ |= state == kEstablished;
  manager_.Reschedule(*this, deadline);
}

void Connection::EnterTimeWait(Time now) { Enter(kTimeWait, now + kTimeWaitPeriod); }

void Connection::Notify(Kind kind, int status, const Terms& terms) {
  if (user_ != nullptr) user_->OnEvent({kind, status, terms});
}

// Calls from the user.

void Connection::SendRequest(Time now, const Terms& terms) {
  local_ = terms;
  if (datagram()) {
    wire::SidrReq req{
        .request_id = local_id_, .pkey = wire::kDefaultPkey, .service_id = service_id_};
    SetPrivateData(req, terms.private_data);
    return SendUntilAnswered(now, kReqSent, req);
  }
  wire::Req req = MakeReq(terms, path_, qp_type_);
  req.local_id = local_id_;
  req.service_id = service_id_;
  req.guid = manager_.guid_;
  req.starting_psn = receive_psn_;
  SendUntilAnswered(now, kReqSent, req, terms.ece.options);
}

void Connection::Accept(Time now, const Terms& terms) {
  Require(state_ == kReqReceived);
  local_ = terms;
  if (datagram()) {
    wire::SidrRep rep{
        .request_id = remote_id_, .qp = terms.qp, .service_id = service_id_, .qkey = terms.qkey};
    SetPrivateData(rep, terms.private_data);
    EnterTimeWait(now);
    return Send(rep);
  }
  peer_.responder_resources = terms.responder_resources;
  peer_.initiator_depth = terms.initiator_depth;
  wire::Rep rep = MakeRep(terms, qp_type_);
  rep.ids = ids();
  rep.guid = manager_.guid_;
  rep.starting_psn = receive_psn_;
  SendUntilAnswered(now, kRepSent, rep, terms.ece.options);
}

void Connection::Confirm() {
  Require(state_ == kRepReceived);
  Enter(kEstablished);
  Send(wire::Rtu{ids()});
}

void Connection::Reject(Time now, RejectReason reason, Bytes private_data) {
  Require(state_ <= kRepReceived);
  // The peer may already be established. A REJ is sent only once, but a DREQ is retransmitted.
  if (state_ == kRepSent && reason != RejectReason::kTimeout) return Disconnect(now);
  const State before = state_;
  EnterTimeWait(now);
  if (datagram()) {
    wire::SidrRep rep{.request_id = remote_id_,
                      .status = reason == RejectReason::kInvalidServiceId
                                    ? wire::SidrStatus::kUnsupported
                                    : wire::SidrStatus::kRejected,
                      .service_id = service_id_};
    SetPrivateData(rep, private_data);
    if (passive_) Send(rep);
    return;
  }
  wire::Rej rej = MakeRej(ids(), CmSubject::kOther, reason);
  if (before == kReqReceived) rej.subject = CmSubject::kReq;
  if (before == kRepReceived) rej.subject = CmSubject::kRep;
  if (reason == RejectReason::kTimeout) {
    // The peer's ID may be unknown, so the peer finds the connection by our GUID and local ID.
    rej.information_length = sizeof(wire::Guid) << 1;
    std::ranges::copy(manager_.guid_, rej.information.begin());
  } else if (reason == RejectReason::kInvalidPathMtu) {
    SetAcceptableMtu(rej, manager_.host_.active_mtu());
  }
  SetPrivateData(rej, private_data);
  Send(rej);
}

void Connection::Establish() {
  Require(state_ == kRepSent);
  Enter(kEstablished);
  Notify(Kind::kEstablished);
}

void Connection::Disconnect(Time now) {
  Require(!datagram());
  if (state_ == kEstablished || state_ == kRepSent) {
    ++transaction_;
    SendUntilAnswered(now, kDreqSent, wire::Dreq{ids(), peer_.qp});
  } else if (state_ == kDreqReceived) {
    EnterTimeWait(now);
    Send(wire::Drep{ids()});
  }
}

void Connection::Release(Time now) {
  user_ = nullptr;
  if (state_ == kClosed) return Enter(kClosed, now);
  if (state_ == kReqSent) return Reject(now, RejectReason::kTimeout);
  if (state_ <= kRepReceived) return Reject(now, RejectReason::kConsumer);
  if (!datagram()) Disconnect(now);
}

unsigned Connection::QpAttributes(ibv_qp_state state, ibv_qp_attr& out) const {
  // The passive end reports the REQ's limits until Accept replaces them with its own.
  const auto limit = [](uint8_t reads) {
    return std::min<uint8_t>(reads, verbs::kMaxReadsAndAtomics);
  };
  const uint8_t resources = limit((state_ == kReqSent ? local_ : peer_).responder_resources);
  out = {.qp_state = state,
         .path_mtu = path_.mtu,
         .rq_psn = receive_psn_,
         .sq_psn = send_psn_,
         .dest_qp_num = ToInteger(peer_.qp),
         .qp_access_flags =
             IBV_ACCESS_REMOTE_WRITE | verbs::kAccessFlushGlobal |
             (resources != 0 ? unsigned{IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC} : 0),
         .max_rd_atomic = limit(peer_.initiator_depth),
         .max_dest_rd_atomic = resources,
         .port_num = verbs::kPortNumber,
         .timeout = path_.ack_timeout,
         .retry_cnt = ThreeBits((passive_ ? peer_ : local_).retry_count),
         .rnr_retry = peer_.rnr_retry_count};
  Require(state_ < kTimeWait);
  if (state == IBV_QPS_INIT) {
    return IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  }
  Require(state_ != kReqSent && (state == IBV_QPS_RTR || state == IBV_QPS_RTS));
  return MaskFor(qp_type_, state);
}

// An MRA shows that the peer's CM has the message, and is waiting for its program.
Evidence Connection::DescribeWait() const {
  return {.evident = extended_until_ ? std::optional(Cause::kNotAccepted) : std::nullopt,
          .by_elimination = Cause::kNotAccepted,
          .since = first_sent_at_,
          .hears_peer = peer_has_repeated_};
}

// Messages from the peer (IBTA 12.9.7).

void Connection::OnRequest(const wire::Mad& mad) {
  passive_ = true;
  transaction_ = mad.transaction;
  remote_id_ = mad.As<wire::Req>().local_id;
  if (datagram()) {
    peer_.private_data = PrivateDataOf(mad.As<wire::SidrReq>());
  } else {
    peer_ = TermsOf(mad.As<wire::Req>(), mad.modifier);
    send_psn_ = mad.As<wire::Req>().starting_psn;
  }
  Enter(kReqReceived);
}

// Either our answer was lost, or the user has not answered yet, which an MRA tells the peer.
void Connection::OnDuplicateRequest() {
  peer_has_repeated_ = true;
  const CmAttribute answer = last_sent_.attribute();
  if (state_ == kRepSent || answer == CmAttribute::kRej || answer == CmAttribute::kSidrRep) {
    Transmit(last_sent_);
  } else if (state_ == kReqReceived && !datagram()) {
    SendMra(CmSubject::kReq);
  }
}

void Connection::OnMad(Time now, const wire::Mad& mad) {
  switch (mad.attribute()) {
    case CmAttribute::kRep:
      return OnRep(mad);
    case CmAttribute::kRtu:
      if (state_ == kRepSent) Establish();
      return;
    case CmAttribute::kMra:
      return OnMra(now, mad.As<wire::Mra>());
    case CmAttribute::kRej:
      return OnRej(now, mad.As<wire::Rej>());
    case CmAttribute::kDreq:
      return OnDreq(now, mad);
    case CmAttribute::kDrep:
      if (state_ != kDreqSent) return;
      EnterTimeWait(now);
      return Notify(Kind::kDisconnected);
    default:
      return OnSidrRep(now, mad.As<wire::SidrRep>());
  }
}

// As in Linux, only the first MRA counts, and it allows its service timeout for each retry.
// Departure from IBTA 12.9.8.5: the answer could be lost, so retries go on meanwhile, and a service
// timeout longer than our own is cut to that.
void Connection::OnMra(Time now, const wire::Mra& mra) {
  if ((state_ != kReqSent && state_ != kRepSent) || extended_until_) return;
  const Duration service = IbTimeout(std::min<unsigned>(mra.service_timeout >> 3, kServiceTimeout));
  extended_until_ = now + (kMaxRetries + 1) * service;
  retries_ = std::max(retries_, kResponseTimeout - kFirstTimeout);
}

void Connection::OnRep(const wire::Mad& mad) {
  const auto rep = mad.As<wire::Rep>();
  if (state_ == kRepReceived) return SendMra(CmSubject::kRep);
  if (state_ != kReqSent) {
    // Our RTU or REJ was lost, or we timed out before we knew the peer's communication ID.
    if (state_ == kEstablished && !passive_) Send(wire::Rtu{ids()});
    if (state_ >= kTimeWait && !was_established_) {
      Send(MakeRej({local_id_, rep.ids.local}, CmSubject::kRep, RejectReason::kConsumer));
    }
    return;
  }
  remote_id_ = rep.ids.local;
  peer_ = TermsOf(rep, mad.modifier, qp_type_);
  path_.ack_timeout = AddAckDelay(path_.ack_timeout, Byte(rep.delay_and_flow_control >> 3));
  send_psn_ = rep.starting_psn;
  Enter(kRepReceived);
  Notify(Kind::kReplied, 0, peer_);
}

void Connection::OnRej(Time now, const wire::Rej& rej) {
  if (state_ >= kDreqReceived) return;
  if (state_ == kReqSent && rej.reason == static_cast<uint16_t>(RejectReason::kInvalidPathMtu) &&
      path_.mtu > IBV_MTU_256) {
    const auto next_smaller = static_cast<ibv_mtu>(path_.mtu - 1);
    path_.mtu = std::min(AcceptableMtuOf(rej).value_or(next_smaller), next_smaller);
    // A new transaction ID keeps a duplicate of this REJ from lowering the MTU again.
    ++transaction_;
    return SendRequest(now, local_);
  }
  const bool connected = state_ >= kEstablished;
  EnterTimeWait(now);
  if (connected) return Notify(Kind::kDisconnected);
  Notify(Kind::kRejected, rej.reason, {.private_data = PrivateDataOf(rej)});
}

void Connection::OnDreq(Time now, const wire::Mad& mad) {
  if (state_ == kReqSent) {
    // The peer accepted and then disconnected, and its REP has not arrived.
    remote_id_ = mad.As<wire::Dreq>().ids.local;
  } else if (state_ == kReqReceived || mad.As<wire::Dreq>().remote_qp != local_.qp) {
    return;
  }
  if (state_ == kRepSent) Establish();  // The DREQ shows that the peer received our REP.
  const State before = state_;
  transaction_ = mad.transaction;
  if (before == kEstablished) {
    // The DREP waits for the user, who must first stop its QP.
    Enter(kDreqReceived);
    return Notify(Kind::kDisconnected);
  }
  if (before == kDreqReceived) return;
  if (before < kTimeWait) EnterTimeWait(now);
  Send(wire::Drep{ids()});
  if (before == kDreqSent) Notify(Kind::kDisconnected);
  if (before < kEstablished) Notify(Kind::kRejected, static_cast<int>(RejectReason::kConsumer));
}

void Connection::OnSidrRep(Time now, const wire::SidrRep& rep) {
  if (state_ != kReqSent) return;
  EnterTimeWait(now);
  Notify(rep.status == wire::SidrStatus::kSuccess ? Kind::kEstablished : Kind::kUnreachable,
         static_cast<int>(rep.status),
         {.qp = rep.qp, .qkey = rep.qkey, .private_data = PrivateDataOf(rep)});
}

void Connection::OnTimer(Time now) {
  if (state_ == kTimeWait) {
    Enter(kClosed);
    if (was_established_) Notify(Kind::kTimeWaitOver);
  } else if (retries_ < kMaxRetries || now < extended_until_) {
    VERBSD_ASSERT(state_ == kReqSent || state_ == kRepSent || state_ == kDreqSent);
    Enter(state_, now + RetryInterval(++retries_));
    Transmit(last_sent_);
  } else if (state_ == kDreqSent) {
    EnterTimeWait(now);
    Notify(Kind::kDisconnected, -ETIMEDOUT);
  } else {
    Reject(now, RejectReason::kTimeout);
    Notify(Kind::kUnreachable, -ETIMEDOUT);
  }
}

}  // namespace verbsd::roce::cm
