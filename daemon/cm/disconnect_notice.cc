#include "daemon/cm/disconnect_notice.h"

#include "daemon/cm/id.h"
#include "daemon/cm/service.h"

namespace verbsd::daemon {

void DisconnectNotice::Post(CmId& id, wire::QpNumber qp, const rdma_ucm_event_resp& event) {
  id_ = &id;
  qp_ = qp;
  event_ = event;
  timeout_.emplace(id.service().loop(), kNever, [this] { Check(); });
  Check();
}

void DisconnectNotice::Hurry() {
  hurried_ = true;
  Check();
}

// Each wait is twice the last, and all come to 127 ms. Some programs poll only after the event.
void DisconnectNotice::Check() {
  constexpr Duration kLongestWait = std::chrono::milliseconds(64);
  if (id_ == nullptr) return;
  if (hurried_ || wait_ > kLongestWait || !WouldOvertake()) {
    return std::exchange(id_, nullptr)->Post(event_);
  }
  timeout_->ArmBy(Now() + std::exchange(wait_, 2 * wait_));
}

bool DisconnectNotice::WouldOvertake() const {
  const Pause pause(id_->local().device->workers().OfQp(qp_));
  const datapath::Qp* qp = pause->scheduler.FindQp(qp_);
  if (qp == nullptr) return false;
  if (qp->context().has_late_async_event()) return true;
  const auto holds_one = [&](datapath::Cq* cq) { return cq != nullptr && cq->HasSuccessOf(qp_); };
  return holds_one(qp->spec().receive_cq) || holds_one(qp->spec().send_cq);
}

}  // namespace verbsd::daemon
