#pragma once

#include <cstdint>
#include <memory>

#include <absl/container/flat_hash_map.h>

#include "datapath/queues/cq.h"
#include "datapath/queues/srq.h"
#include "datapath/roce/roce_qp.h"

// The receiving side of XRC (IBTA annex A14), where one QP serves the SRQs of several processes.
namespace verbsd::datapath {

class XrcSrq;
class XrcTarget;

// One worker's part of an XRC domain. A target QP reaches the SRQs of its own part.
class XrcDomain {
 public:
  explicit XrcDomain(RocePort& port) : port_(port) {}

  // The caller must give it a handle at once. It lasts until its last handle is destroyed.
  XrcTarget& CreateTarget(Context& context, wire::QpNumber number);
  XrcTarget* FindTarget(wire::QpNumber number) const;
  const XrcSrq* FindSrq(uint32_t number) const;

 private:
  friend class XrcSrq;
  friend class XrcTarget;

  RocePort& port_;
  absl::flat_hash_map<wire::QpNumber, std::unique_ptr<XrcTarget>> targets_;
  absl::flat_hash_map<uint32_t, const XrcSrq*> srqs_;
};

// An SRQ's membership of a domain.
class XrcSrq final : public verbs::XrcSrq {
 public:
  XrcSrq(XrcDomain& of, uint32_t number, Srq& srq, Cq& completions);
  XrcSrq(XrcSrq&&) = delete;
  ~XrcSrq();

  Context& context() const { return context_; }

 private:
  XrcDomain& of_;
  uint32_t number_;
  Context& context_;
};

// A target QP belongs to no one context. It moves to that of each SRQ that it serves, so that the
// rules for a stalled context hold as they do for any QP. Until it has served one, or once that has
// gone, it stays with its oldest handle's.
class XrcTarget final : public RoceQp {
 public:
  // An ibv_qp that has created or opened the QP. Each gets all of its events.
  class Handle : public ListHook<Handle> {
   public:
    Handle(XrcTarget& qp, Context& context, uint64_t user_handle);
    Handle(Handle&&) = delete;
    ~Handle();

    XrcTarget& qp() const { return qp_; }
    const EventSource& events() const { return events_; }
    bool is_last() const { return &qp_.handles_.front() == &qp_.handles_.back(); }

   private:
    friend class XrcTarget;

    XrcTarget& qp_;
    Context& context_;
    EventSource events_;
  };

  XrcTarget(XrcDomain& domain, Context& context, wire::QpNumber number);

  void OnEvent(ibv_event_type event) override;
  void OnSrqDestroyed(const XrcSrq& srq);

 private:
  const verbs::XrcSrq* SelectSrq(uint32_t number) override;
  void PrepareFor(uint32_t number) override;
  void OnHandleDestroyed();
  void ReturnToHandle();

  XrcDomain& domain_;
  List<Handle> handles_;
  const XrcSrq* selected_ = nullptr;
};

}  // namespace verbsd::datapath
