#pragma once

#include <infiniband/verbs.h>
#include <rdma/rdma_user_cm.h>

#include <cstdint>

#include "protocol/bytes.h"
#include "protocol/roce/cm/connection.h"

namespace verbsd::daemon {

class CmId;

// The part of an id that depends on the transport. A call in the wrong state is refused.
// Destroying it rejects or disconnects the peer.
class CmConnection {
 public:
  virtual ~CmConnection() = default;

  void BelongTo(CmId& id) { id_ = &id; }

  // Fills in the parameters of a CONNECT_REQUEST.
  virtual void DescribeRequest(rdma_ucm_event_resp& event) const = 0;
  virtual void Accept(const rdma_ucm_conn_param& parameters) = 0;
  // The active end says that its QP is ready.
  virtual void Confirm() = 0;
  virtual void Reject(uint8_t reason, Bytes private_data) = 0;
  virtual void Disconnect() = 0;
  // The application has seen data arrive.
  virtual void Establish() = 0;

  // The QP has left the connection by itself, which only happens on iWARP.
  virtual void OnQpDisconnected() {}

  // Only RoCE negotiates a path and QP attributes. `mask` says which of those are set.
  virtual const roce::cm::Path* path() const { return nullptr; }
  virtual void AddQpAttributes(ibv_qp_attr& /*attributes*/, unsigned& /*mask*/) const {}

 protected:
  CmId& id() const { return *id_; }

 private:
  CmId* id_ = nullptr;
};

}  // namespace verbsd::daemon
