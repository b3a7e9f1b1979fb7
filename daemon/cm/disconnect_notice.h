#pragma once

#include <rdma/rdma_user_cm.h>

#include <optional>

#include "datapath/os/event_loop.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::daemon {

class CmId;

// A connection's DISCONNECTED event, which waits a while for the program to poll the QP's
// successful completions. A program that sees the event first may destroy the QP, which purges
// them, as on hardware: libfabric then waits for ever for its last message. To keep them instead,
// as rxe does, crashes it. The race is rare on hardware, but a worker often has the program's core.
// It also waits for an asynchronous event whose write has stalled, since that may give the cause.
class DisconnectNotice {
 public:
  void Post(CmId& id, wire::QpNumber qp, const rdma_ucm_event_resp& event);
  // The event waits no more, whether it has been posted or is yet to be.
  void Hurry();

 private:
  void Check();
  bool WouldOvertake() const;

  CmId* id_ = nullptr;  // Set while the event waits.
  wire::QpNumber qp_{};
  rdma_ucm_event_resp event_{};
  Duration wait_ = std::chrono::milliseconds(1);
  bool hurried_ = false;
  std::optional<EventLoop::Timeout> timeout_;
};

}  // namespace verbsd::daemon
