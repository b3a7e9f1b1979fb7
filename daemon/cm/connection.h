#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_user_cm.h>

#include <cstdint>

#include "daemon/cm/disconnect_notice.h"
#include "protocol/bytes.h"
#include "protocol/roce/cm/connection.h"

namespace verbsd::daemon {

class CmId;

// The transport's part of a connected or connecting id. It refuses a call in the wrong state.
// Destroying it rejects or disconnects the peer.
class CmConnection {
 public:
  virtual ~CmConnection() = default;

  void SetId(CmId& id) { id_ = &id; }

  // Fills in the parameters of a CONNECT_REQUEST.
  virtual void DescribeRequest(rdma_ucm_event_resp& event) const = 0;
  virtual void Accept(const rdma_ucm_conn_param& parameters) = 0;
  // The active side reports that its QP is ready, as in rdma_establish. RoCE then sends the RTU.
  virtual void Confirm() = 0;
  virtual void Reject(uint8_t reason, Bytes private_data) = 0;
  // Sends the QP's posted WRs, as Scheduler::CatchUp does. The destructor cannot wait for a stall.
  virtual void CatchUp() = 0;
  virtual void Disconnect() = 0;
  // Serves rdma_notify, by which the application reports that data arrived before the RTU.
  virtual void Establish() = 0;

  // Returns nothing unless the connection is waiting for the peer to answer.
  virtual std::optional<Evidence> DescribeWait() const = 0;

  // The QP has left the connection without rdma_disconnect, which happens only on iWARP.
  virtual void OnQpDisconnected() {}

  // Only RoCE negotiates a path and QP attributes. `mask` says which of those are set.
  virtual const roce::cm::Path* path() const { return nullptr; }
  virtual void AddQpAttributes(ibv_qp_attr& /*attributes*/, unsigned& /*mask*/) const {}

 protected:
  CmId& id() const { return *id_; }
  DisconnectNotice& disconnect_notice() { return disconnect_notice_; }

 private:
  CmId* id_ = nullptr;
  DisconnectNotice disconnect_notice_;
};

}  // namespace verbsd::daemon
