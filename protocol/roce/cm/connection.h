#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <vector>

#include "protocol/time.h"
#include "protocol/wire/cm_mad.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::roce::cm {

class Manager;

// What one end offers. The read limits are always as seen from the end that holds this.
struct Terms {
  wire::QpNumber qp{};
  uint32_t qkey = 0;
  uint8_t responder_resources = 0;
  uint8_t initiator_depth = 0;
  uint8_t retry_count = 0;
  uint8_t rnr_retry_count = 0;  // For the other end to use.
  bool flow_control = false;
  bool srq = false;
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
  // The number of its rdma_cm_id, by which a refusal names it.
  virtual uint32_t id_number() const = 0;
};

// One end of a connection (IBTA 12.9), or of a service ID resolution (12.11) if it is for
// datagrams. It sets up no QP: the application does, from QpAttributes. A call of the user's in
// the wrong state is refused with EINVAL.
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
             bool datagram);

  State state() const { return state_; }
  bool datagram() const { return datagram_; }
  uint64_t service_id() const { return service_id_; }
  const Path& path() const { return path_; }
  const Terms& peer_terms() const { return peer_; }

  // For the user.

  void Accept(Time now, const Terms& terms);
  void Confirm();
  void Reject(Time now, wire::RejectReason reason, Bytes private_data = {});
  // Data has arrived, which is as good as the RTU.
  void Establish();
  // Refused only for datagrams. With nothing to close, it does nothing.
  void Disconnect(Time now);
  // The user is gone. Whatever is open is closed, and the manager deletes this in its own time.
  void Release(Time now);

  // What to pass to ibv_modify_qp for a state, but for the address vector. Returns the mask.
  unsigned QpAttributes(ibv_qp_state state, ibv_qp_attr& out) const;

 private:
  friend class Manager;

  void Require(bool allowed) const;
  void SendRequest(Time now, const Terms& terms);
  void OnRequest(const wire::Mad& mad);
  void OnRepeatedRequest();
  void OnMad(Time now, const wire::Mad& mad);
  void OnRep(const wire::Rep& rep);
  void OnRej(Time now, const wire::Rej& rej);
  void OnDreq(Time now, const wire::Mad& mad);
  void OnSidrRep(Time now, const wire::SidrRep& rep);
  void OnTimer(Time now);

  wire::CommunicationIds ids() const { return {local_id_, remote_id_}; }
  void Send(const auto& message);
  void SendUntilAnswered(Time now, State state, const auto& message);
  void SendMra(wire::CmSubject subject);
  void Enter(State state, Time deadline = kNever);
  void EnterTimeWait(Time now);
  void Tell(Event::Kind kind, int status = 0, const Terms& terms = {});

  Manager& manager_;
  User* user_ = nullptr;
  const uint32_t local_id_;
  const uint64_t service_id_;
  const bool datagram_;
  Path path_;
  State state_ = State::kClosed;
  bool passive_ = false;
  bool was_established_ = false;
  uint32_t remote_id_ = 0;
  uint64_t transaction_;
  Terms own_;
  Terms peer_;
  // Each end names the PSN that it expects to receive.
  uint32_t receive_psn_;
  uint32_t send_psn_ = 0;

  wire::Mad last_sent_;
  unsigned retries_ = 0;
  Time deadline_ = kNever;
};

}  // namespace verbsd::roce::cm
