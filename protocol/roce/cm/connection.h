#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/evidence.h"
#include "protocol/time.h"
#include "protocol/verbs/fault_injector.h"
#include "protocol/wire/cm_mad.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::roce::cm {

class Manager;

// Enhanced connection establishment (ECE): options that only the two ends' providers understand.
struct Ece {
  uint32_t vendor_id = 0;
  uint32_t options = 0;

  bool operator==(const Ece&) const = default;
};

// The parameters in a REQ or REP, as in rdma_conn_param. Responder resources and initiator depth
// are always from the local end's point of view.
struct Terms {
  wire::QpNumber qp{};
  uint32_t qkey = 0;
  uint8_t responder_resources = 0;
  uint8_t initiator_depth = 0;
  uint8_t retry_count = 0;
  uint8_t rnr_retry_count = 0;  // The receiver of the message uses this (IBTA 12.7.39).
  bool flow_control = false;
  bool srq = false;
  Ece ece;
  std::vector<uint8_t> private_data;
};

struct Path {
  wire::Flow flow;
  ibv_mtu mtu = IBV_MTU_1024;
  uint8_t ack_timeout = 0;
};

struct Event {
  enum class Kind : uint8_t {
    kReplied,  // The active end must now bring up its QP, then call Confirm.
    kEstablished,
    kRejected,
    kUnreachable,
    kDisconnected,
    kTimeWaitOver,
  };

  Kind kind;
  int status = 0;  // A reject reason, a SIDR status, or -ETIMEDOUT.
  Terms terms;
};

class User {
 public:
  virtual ~User() = default;
  // Must not call back into the connection.
  virtual void OnEvent(const Event& event) = 0;
  // Returns whether an injected fault loses a message of the connection.
  virtual bool Loses(verbs::Direction /*direction*/) { return false; }
};

// One end of a connection (IBTA 12.9.7), or of a service ID resolution (SIDR, IBTA 12.11) if its
// QP is UD. The application modifies its own QP, from QpAttributes. A user's call in the wrong
// state is refused with EINVAL.
// Departure from IBTA 12: only client/server connections are made, as RDMA CM programs expect.
// There is no peer-to-peer mode (12.10.4), redirection (12.10.7) or alternate path (12.6.3).
class Connection {
 public:
  enum class State : uint8_t {
    kReqSent,
    kReqReceived,
    kRepSent,
    kRepReceived,
    kEstablished,
    kDreqSent,
    kDreqReceived,
    kTimeWait,
    kClosed,
  };

  Connection(Manager& manager, uint32_t local_id, uint64_t service_id, const Path& path,
             ibv_qp_type qp_type);

  State state() const { return state_; }
  // The type of this end's QP. With XRC, the active end sends and the passive end receives.
  ibv_qp_type qp_type() const { return qp_type_; }
  bool datagram() const { return qp_type_ == IBV_QPT_UD; }
  uint64_t service_id() const { return service_id_; }
  const Path& path() const { return path_; }
  const Terms& peer_terms() const { return peer_; }
  // Describes the wait for an answer to the last REQ or REP.
  Evidence DescribeWait() const;

  void Accept(Time now, const Terms& terms);
  void Confirm();
  void Reject(Time now, wire::RejectReason reason, Bytes private_data = {});
  // Data has arrived on the QP, which substitutes for a lost RTU.
  void Establish();
  // Sends a DREQ or DREP if the state calls for one. It is refused only for SIDR.
  void Disconnect(Time now);
  // Detaches the user, and rejects or disconnects. The manager deletes the object after TimeWait.
  void Release(Time now);

  // Gives ibv_modify_qp's attributes for `state`, except the address vector. Returns the mask.
  unsigned QpAttributes(ibv_qp_state state, ibv_qp_attr& out) const;

 private:
  friend class Manager;

  void SendRequest(Time now, const Terms& terms);
  void OnRequest(const wire::Mad& mad);
  void OnDuplicateRequest();
  void OnMad(Time now, const wire::Mad& mad);
  void OnMra(Time now, const wire::Mra& mra);
  void OnRep(const wire::Mad& mad);
  void OnRej(Time now, const wire::Rej& rej);
  void OnDreq(Time now, const wire::Mad& mad);
  void OnSidrRep(Time now, const wire::SidrRep& rep);
  void OnTimer(Time now);

  wire::CommunicationIds ids() const { return {local_id_, remote_id_}; }
  bool IsLost(verbs::Direction direction) const {
    return user_ != nullptr && user_->Loses(direction);
  }
  void Transmit(const wire::Mad& mad);
  void Send(const auto& message, uint32_t modifier = 0);
  void SendUntilAnswered(Time now, State state, const auto& message, uint32_t modifier = 0);
  void SendMra(wire::CmSubject subject);
  void Enter(State state, Time deadline = kNever);
  void EnterTimeWait(Time now);
  void Notify(Event::Kind kind, int status = 0, const Terms& terms = {});

  Manager& manager_;
  User* user_ = nullptr;
  const uint32_t local_id_;
  const uint64_t service_id_;
  const ibv_qp_type qp_type_;
  Path path_;
  State state_ = State::kClosed;
  bool passive_ = false;
  bool was_established_ = false;
  uint32_t remote_id_ = 0;
  uint64_t transaction_;
  Terms local_;
  Terms peer_;
  // The Starting PSN in a REQ or REP is the one that its sender expects (IBTA 12.7.31).
  uint32_t receive_psn_;
  uint32_t send_psn_ = 0;

  wire::Mad last_sent_;
  Time first_sent_at_{};
  bool peer_has_repeated_ = false;  // It has sent its REQ again since then.
  unsigned retries_ = 0;
  std::optional<Time> extended_until_;  // An MRA has asked us to wait this long for the answer.
  Time deadline_ = kNever;
};

}  // namespace verbsd::roce::cm
