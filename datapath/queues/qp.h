#pragma once

#include <infiniband/verbs.h>

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "datapath/fault/qp_faults.h"
#include "datapath/queues/context.h"
#include "datapath/queues/qp_watch.h"
#include "datapath/queues/work_rings.h"
#include "protocol/verbs/queue_pair.h"

namespace verbsd::datapath {

class Cq;
class Srq;

// Joins a QP's state machine to its application's rings, and to its worker's scheduler and timers.
// Each transport has a subclass.
class Qp : public verbs::QpOwner,
           public Timer,
           public ListHook<Runnable>,
           public ListHook<Active>,
           public ListHook<Held>,
           public ListHook<HeldByPeer> {
 public:
  struct Spec {
    uint32_t handle;
    wire::QpNumber number;
    uint64_t user_handle;
    ibv_qp_type type;
    uint32_t pd;
    bool signal_all;
    ibv_qp_cap capacity;
    Cq* send_cq;  // An XRC target has no CQ, no handle and no rings.
    Cq* receive_cq;
    Srq* srq;          // Null if the QP has its own receive queue.
    uint32_t opcodes;  // A bit is set for each ibv_wr_opcode that the QP accepts.
  };

  ~Qp() override;

  Context& context() const { return *context_; }
  verbs::QueuePair& state_machine() const { return *state_machine_; }
  // Its capacity is what the rings really hold, which may be more than was asked for.
  const Spec& spec() const { return spec_; }
  const std::array<abi::RingLayout, 2>& layouts() const { return layouts_; }
  const Arena::Block& block() const { return *block_; }
  const EventSource& events() const { return events_; }
  const RingReader& requests() const { return send_ring_.reader(); }
  // Returns the QP's own receive queue or its SRQ's, or null if it has neither.
  const RingReader* receives() const;
  QpWatch& watch() { return watch_; }
  // Returns null unless the QP has ever had an injected fault.
  const QpFaults* faults() const { return faults_.get(); }
  bool HasRequestUsing(verbs::MemoryKey key) { return send_ring_.HasRequestUsing(key); }
  Capture::Subject subject() const { return context_->SubjectOf(spec_.number); }

  // Serves ibv_modify_qp. `path` is the resolved address vector, if the mask has one.
  virtual void Modify(const ibv_qp_attr& changes, unsigned mask, const wire::Flow& path) = 0;
  // Returns the peer's address, or an empty string if the QP has no peer.
  virtual std::string peer() const = 0;
  virtual Ends ends() const = 0;
  virtual wire::IpAddress local_address() const = 0;
  // Returns the most payload that one of its packets or TCP segments can have, or zero.
  virtual uint32_t mtu() const = 0;
  // Names the QP and its peer, for the log.
  std::string Name() const;

  // Gives the QP these injected faults, in place of any others.
  void SetFaults(const Faults& faults);
  // Lets all that faults have delayed pass now, so that a disconnection does not overtake it.
  virtual void HurryDelayed() { state_machine_->HurryDelayed(); }
  // Moves the QP to the error state, with IBV_EVENT_QP_FATAL.
  void FailFatally(ibv_wc_status status, const char* why);

  // Gives the QP a turn at sending, and returns how much of the budget of packets it used. An
  // `urgent` turn does not wait for other QPs, or for the chance of a direct transfer.
  uint32_t Run(Time now, uint32_t budget, bool urgent = false);

  // Whether even an urgent turn sends nothing, until the stall of a direct transfer's peer ends.
  bool awaits_peer() const { return stalled_peer_; }

  // The QP's context calls these, in this order, when its stall ends.
  void OnWritesLost();
  void Resume(StallEnd end);
  // The context of its direct transfers' peer calls one of these instead.
  void OnPeerResumed(StallEnd end);
  void OnPeerClosed();

  void OnExpiry(Time now) override;
  void Wake() override;
  void OnStateChange(ibv_qp_state state) override;
  void OnEvent(ibv_event_type event) override;
  void OnFailure(ibv_wc_status status, const verbs::Explanation& explanation) override;
  void OnRetrying() override { watch_.OnRetrying(); }
  void OnPeerRepeating() override { watch_.OnPeerRepeating(); }
  void OnFirstSuccess() override;

 protected:
  Qp(Context& context, const Spec& spec);

  // A subclass makes its state machine from Parts(), and hands it over with Adopt.
  verbs::QpParts Parts();
  template <typename StateMachine>
  StateMachine& Adopt(std::unique_ptr<StateMachine> made) {
    StateMachine& adopted = *made;
    state_machine_ = std::move(made);
    return adopted;
  }
  // Returns the QP that this one sends to, if that is on the same worker.
  virtual Qp* LocalPeer() const = 0;
  // The QP has got its first fault, or with null has lost its last.
  virtual void UseFaults(QpFaults* faults) { state_machine_->UseFaults(faults); }
  // This must follow each call of the state machine, which may have moved its deadline.
  void AfterActivity();
  // Puts off all that the QP would do until its context's stall ends. It is `interrupted` if the
  // stall began in its own turn or batch.
  void Suspend(bool interrupted);
  bool takes_packets() const { return !context_->is_stalled() && resumes_at_ == kNever; }
  // Handles what has arrived while the QP was held.
  virtual void DeliverHeld() {}
  // Makes an XRC target take its turns, and its stalls, with another context of the same worker.
  void MoveTo(Context& context);

 private:
  Qp* DirectPeer() const;
  void FailForLostWrites();
  void ResumeLater();

  Context* context_;
  Spec spec_;
  EventSource events_;
  std::array<abi::RingLayout, 2> layouts_;
  std::unique_ptr<Arena::Block> block_;
  std::unique_ptr<abi::RingHeader> empty_ring_;  // It is the send ring if there is no block.
  SendRing send_ring_;
  std::optional<ReceiveRing> receive_ring_;
  std::unique_ptr<QpFaults> faults_;  // It is null until the first fault.
  std::unique_ptr<verbs::QueuePair> state_machine_;
  QpWatch watch_{*this};
  bool interrupted_ = false;
  bool moved_into_stall_ = false;  // So it was not this QP that the stall interrupted.
  bool stalled_peer_ = false;      // The peer's stall began in this QP's direct transfer.
  Time resumes_at_ = kNever;
};

}  // namespace verbsd::datapath
