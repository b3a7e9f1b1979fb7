#pragma once

#include <cstdint>
#include <set>
#include <utility>

#include <absl/container/flat_hash_map.h>
#include <absl/container/node_hash_map.h>

#include "protocol/counters.h"
#include "protocol/roce/cm/connection.h"

namespace verbsd::roce::cm {

// The communication manager of one port (IBTA 12): it dispatches MADs and timers to connections.
class Manager {
 public:
  class Host {
   public:
    struct Verdict {
      User* user = nullptr;  // If this is null, the request is rejected, unless `busy`.
      bool busy = false;     // The request is dropped, so that the peer retransmits it.
    };

    virtual ~Host() = default;
    virtual void Send(const wire::Flow& flow, const wire::Mad& mad) = 0;
    virtual uint32_t Random() = 0;
    // Asks for OnTimer at `deadline` or sooner. After OnTimer, the next is due at deadline().
    virtual void WakeBy(Time deadline) = 0;
    virtual ibv_mtu active_mtu() const = 0;
    // A request is about to be rejected, whether or not anything listens for it.
    virtual void OnInvalidRequest(const Connection& connection, wire::RejectReason reason) = 0;
    // Finds a listener. The connection stays until its user releases it.
    virtual Verdict OnRequest(Connection& connection) = 0;
  };

  Manager(Host& host, const wire::Guid& guid) : host_(host), guid_(guid) {}

  Connection& Connect(Time now, User& user, uint64_t service_id, const Path& path,
                      const Terms& terms, ibv_qp_type qp_type);

  Drop Receive(Time now, const wire::Flow& from, const wire::Mad& mad);
  Time deadline() const { return timers_.empty() ? kNever : timers_.begin()->first; }
  void OnTimer(Time now);

  size_t size() const { return connections_.size(); }

 private:
  friend class Connection;

  using RemoteId = std::pair<wire::IpAddress, uint32_t>;
  using RemoteQp = std::pair<wire::IpAddress, wire::QpNumber>;

  void Reschedule(Connection& connection, Time deadline);

  Connection& Create(uint64_t service_id, const Path& path, ibv_qp_type qp_type);
  void Delete(Connection& connection);
  void OnRequest(Time now, const wire::Flow& reply_flow, const wire::Mad& mad);
  Failure<wire::RejectReason> Validate(Time now, const wire::Mad& mad,
                                       const Connection& connection);
  Connection* Find(const wire::IpAddress& peer, const wire::Mad& mad);
  void AnswerUnknownId(const wire::Flow& reply_flow, const wire::Mad& mad);

  Host& host_;
  wire::Guid guid_;
  absl::node_hash_map<uint32_t, Connection> connections_;  // By local ID.
  // These index only passive connections.
  absl::flat_hash_map<RemoteId, Connection*> by_remote_id_;
  absl::flat_hash_map<RemoteQp, Connection*> by_remote_qp_;
  std::set<std::pair<Time, uint32_t>> timers_;
};

}  // namespace verbsd::roce::cm
