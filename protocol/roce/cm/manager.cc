#include "protocol/roce/cm/manager.h"

#include "protocol/assert.h"
#include "protocol/roce/cm/messages.h"

namespace verbsd::roce::cm {
namespace {

wire::CommunicationIds IdsOf(const wire::Mad& mad) {
  Bytes data = mad.data;
  return Take<wire::CommunicationIds>(data);
}

}  // namespace

using wire::CmAttribute;
using wire::RejectReason;
using State = Connection::State;

Connection& Manager::Create(uint64_t service_id, const Path& path, ibv_qp_type qp_type) {
  uint32_t id = 0;
  while (id == 0 || connections_.contains(id)) id = host_.Random();
  return connections_.try_emplace(id, *this, id, service_id, path, qp_type).first->second;
}

void Manager::Delete(Connection& connection) {
  VERBSD_ASSERT(connection.user_ == nullptr);
  Reschedule(connection, kNever);
  const auto forget = [&](auto& index, auto number) {
    const auto found = index.find(std::pair{connection.path_.flow.destination, number});
    if (found != index.end() && found->second == &connection) index.erase(found);
  };
  forget(by_remote_id_, connection.remote_id_);
  forget(by_remote_qp_, connection.peer_.qp);
  connections_.erase(uint32_t{connection.local_id_});
}

void Manager::Reschedule(Connection& connection, Time deadline) {
  timers_.erase({std::exchange(connection.deadline_, deadline), connection.local_id_});
  if (deadline == kNever) return;
  timers_.emplace(deadline, connection.local_id_);
  host_.WakeBy(deadline);
}

void Manager::OnTimer(Time now) {
  while (deadline() <= now) {
    Connection& connection = connections_.at(timers_.begin()->second);
    if (connection.state() != State::kClosed) connection.OnTimer(now);
    if (connection.state() == State::kClosed && connection.user_ == nullptr) Delete(connection);
  }
}

Connection& Manager::Connect(Time now, User& user, uint64_t service_id, const Path& path,
                             const Terms& terms, ibv_qp_type qp_type) {
  Connection& connection = Create(service_id, path, qp_type);
  connection.user_ = &user;
  connection.SendRequest(now, terms);
  return connection;
}

Drop Manager::Receive(Time now, const wire::Flow& from, const wire::Mad& mad) {
  const CmAttribute attribute = mad.attribute();
  if (!mad.is_cm() || attribute < CmAttribute::kReq || attribute > CmAttribute::kSidrRep) {
    return PortCounter::kDropBadMad;
  }
  const wire::Flow reply_flow{.source = from.destination,
                              .destination = from.source,
                              .source_port = wire::EntropyPort(from.source_port),
                              .hop_limit = wire::kDefaultHopLimit};
  if (attribute == CmAttribute::kReq || attribute == CmAttribute::kSidrReq) {
    OnRequest(now, reply_flow, mad);
  } else if (Connection* connection = Find(from.source, mad)) {
    if (!connection->IsLost(verbs::Direction::kIn)) connection->OnMad(now, mad);
  } else {
    AnswerUnknownId(reply_flow, mad);
    // A DREQ for QP 0 asks only for an answer: the socket link probes its peers that way.
    const bool probe =
        attribute == CmAttribute::kDreq && mad.As<wire::Dreq>().remote_qp == wire::QpNumber{};
    if (!probe) return PortCounter::kDropStaleResponse;
  }
  return {};
}

void Manager::OnRequest(Time now, const wire::Flow& reply_flow, const wire::Mad& mad) {
  // REQ and SIDR_REQ have the sender's ID and the service ID at the same offsets.
  const auto req = mad.As<wire::Req>();
  const RemoteId key{reply_flow.destination, req.local_id};
  if (const auto known = by_remote_id_.find(key); known != by_remote_id_.end()) {
    return known->second->OnDuplicateRequest();
  }

  const bool datagram = mad.attribute() == CmAttribute::kSidrReq;
  Connection& connection = datagram ? Create(req.service_id, Path{reply_flow}, IBV_QPT_UD)
                                    : Create(req.service_id, PathOf(req, reply_flow),
                                             QpTypeFor(req).value_or(IBV_QPT_RC));
  connection.OnRequest(mad);
  Failure<RejectReason> reason = Validate(now, mad, connection);
  if (reason) {
    host_.OnInvalidRequest(connection, *reason);
  } else {
    const Host::Verdict verdict = host_.OnRequest(connection);
    if (verdict.user != nullptr) {
      connection.user_ = verdict.user;
      by_remote_id_[key] = &connection;
      if (connection.peer_.qp != wire::QpNumber{}) {
        by_remote_qp_[{reply_flow.destination, connection.peer_.qp}] = &connection;
      }
      return;
    }
    if (!verdict.busy) reason = RejectReason::kInvalidServiceId;
  }
  // A request that no listener accepts keeps no state, so a flood of them costs no memory.
  if (reason && connection.state() == State::kReqReceived) connection.Reject(now, *reason);
  Delete(connection);
}

Failure<RejectReason> Manager::Validate(Time now, const wire::Mad& mad,
                                        const Connection& connection) {
  if (connection.datagram()) return {};
  const Path& path = connection.path();
  if (!QpTypeFor(mad.As<wire::Req>())) return RejectReason::kInvalidTransport;
  if (path.mtu < IBV_MTU_256 || path.mtu > IBV_MTU_4096) return RejectReason::kInvalidPathMtu;
  // A REP cannot lower the MTU. Linux accepts regardless, and then loses every full packet.
  if (path.mtu > host_.active_mtu()) return RejectReason::kInvalidPathMtu;

  // A REQ from a QP that is already connected shows that the old connection is stale.
  // Departure from IBTA 12.9.8.3.1: REPs are not checked, as only passive connections are indexed.
  const auto old = by_remote_qp_.find(RemoteQp{path.flow.destination, connection.peer_.qp});
  if (old == by_remote_qp_.end() || old->second->state() != State::kEstablished) return {};
  old->second->Disconnect(now);
  return RejectReason::kStaleConnection;
}

Connection* Manager::Find(const wire::IpAddress& peer, const wire::Mad& mad) {
  const wire::CommunicationIds ids = IdsOf(mad);
  const bool datagram = mad.attribute() == CmAttribute::kSidrRep;
  if (mad.attribute() == CmAttribute::kRej && ids.remote == 0) {
    // The peer timed out before it learnt our communication ID.
    const auto found = by_remote_id_.find(RemoteId{peer, ids.local});
    return found != by_remote_id_.end() && !found->second->datagram() ? found->second : nullptr;
  }

  const auto found = connections_.find(datagram ? ids.local : ids.remote);
  if (found == connections_.end()) return nullptr;
  Connection& connection = found->second;
  if (connection.datagram() != datagram || connection.path_.flow.destination != peer)
    return nullptr;
  if (connection.remote_id_ != 0) return connection.remote_id_ == ids.local ? &connection : nullptr;
  const bool answers_an_older_request = mad.attribute() == CmAttribute::kRej &&
                                        mad.As<wire::Rej>().subject == wire::CmSubject::kReq &&
                                        mad.transaction != connection.transaction_;
  return answers_an_older_request ? nullptr : &connection;
}

// Answers a message for an unknown connection (IBTA 12.7.2), so that its sender need not time out.
void Manager::AnswerUnknownId(const wire::Flow& reply_flow, const wire::Mad& mad) {
  const wire::CommunicationIds theirs = IdsOf(mad);
  const wire::CommunicationIds ids{theirs.remote, theirs.local};
  if (mad.attribute() == CmAttribute::kDreq) {
    host_.Send(reply_flow, wire::Mad::Of(mad.transaction, wire::Drep{ids}));
  } else if (mad.attribute() == CmAttribute::kRep) {
    const auto rej = MakeRej(ids, wire::CmSubject::kRep, RejectReason::kInvalidCommunicationId);
    host_.Send(reply_flow, wire::Mad::Of(mad.transaction, rej));
  }
}

}  // namespace verbsd::roce::cm
