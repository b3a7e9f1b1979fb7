#include "datapath/roce/xrc.h"

#include "datapath/queues/scheduler.h"

namespace verbsd::datapath {

XrcTarget& XrcDomain::CreateTarget(Context& context, wire::QpNumber number) {
  return *targets_.emplace(number, std::make_unique<XrcTarget>(*this, context, number))
              .first->second;
}

XrcTarget* XrcDomain::FindTarget(wire::QpNumber number) const {
  const auto found = targets_.find(number);
  return found != targets_.end() ? found->second.get() : nullptr;
}

const XrcSrq* XrcDomain::FindSrq(uint32_t number) const {
  const auto found = srqs_.find(number);
  return found != srqs_.end() ? found->second : nullptr;
}

XrcSrq::XrcSrq(XrcDomain& of, uint32_t number, Srq& srq, Cq& completions)
    : verbs::XrcSrq{{srq.context().memory(), srq.context().keys(), srq.pd()}, srq, completions},
      of_(of),
      number_(number),
      context_(srq.context()) {
  of_.srqs_[number_] = this;
}

XrcSrq::~XrcSrq() {
  of_.srqs_.erase(number_);
  for (const auto& [number, target] : of_.targets_) target->OnSrqDestroyed(*this);
}

XrcTarget::Handle::Handle(XrcTarget& qp, Context& context, uint64_t user_handle)
    : qp_(qp), context_(context), events_{user_handle} {
  qp_.handles_.push_back(*this);
}

XrcTarget::Handle::~Handle() {
  unlink();
  qp_.OnHandleDestroyed();
}

XrcTarget::XrcTarget(XrcDomain& domain, Context& context, wire::QpNumber number)
    : RoceQp(context, {.number = number, .type = IBV_QPT_XRC_RECV}, domain.port_),
      domain_(domain) {}

void XrcTarget::OnEvent(ibv_event_type event) {
  context().capture().OnQp(subject(), Capture::Kind::kEvent, AsBytes(event));
  for (Handle& handle : handles_) handle.context_.RaiseAsyncEvent(handle.events_, event);
}

const verbs::XrcSrq* XrcTarget::SelectSrq(uint32_t number) {
  const XrcSrq* srq = domain_.FindSrq(number);
  if (srq == nullptr) return nullptr;
  if (&srq->context() != &context()) MoveTo(srq->context());
  return selected_ = srq;
}

// A batch's writes are all to one context. If they stall, the next request waits here with them.
void XrcTarget::PrepareFor(uint32_t number) {
  const XrcSrq* srq = domain_.FindSrq(number);
  if (srq == nullptr || &srq->context() == &context() || !takes_packets()) return;
  EndReceiveBatch();
  if (!takes_packets()) return;
  roce().EnterSrq(number);
  context().scheduler().StartPolling(context());
}

void XrcTarget::OnSrqDestroyed(const XrcSrq& srq) {
  roce().ForgetSrq(srq);
  if (selected_ == &srq) ReturnToHandle();
}

void XrcTarget::OnHandleDestroyed() {
  if (handles_.empty()) {
    domain_.targets_.erase(wire::QpNumber{spec().number});
  } else if (selected_ == nullptr) {
    ReturnToHandle();
  }
}

void XrcTarget::ReturnToHandle() {
  selected_ = nullptr;
  Context& home = handles_.front().context_;
  if (&home == &context()) return;
  AbandonBatch();
  MoveTo(home);
  roce().UseDomain({home.memory(), home.keys(), spec().pd});
  if (home.is_stalled()) Suspend(/*interrupted=*/false);
}

}  // namespace verbsd::datapath
