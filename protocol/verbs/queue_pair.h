#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <functional>

#include "protocol/counters.h"
#include "protocol/evidence.h"
#include "protocol/time.h"
#include "protocol/verbs/fault_injector.h"
#include "protocol/verbs/qp_counters.h"
#include "protocol/verbs/queues.h"
#include "protocol/verbs/scatter_gather.h"
#include "protocol/verbs/work_request.h"

namespace verbsd::verbs {

// An XRC target QP has no memory or queues of its own. It executes each request with those of the
// SRQ that the request names (IBTA annex A14).
struct XrcSrq {
  Domain domain;
  ReceiveQueue& queue;
  CompletionQueue& cq;
};

// Says in words why a WR or a QP has failed. With no `cause`, the status implies it.
struct Explanation {
  Explanation(const char* words, std::optional<Cause> known = {}) : why(words), cause(known) {}

  const char* why;
  std::optional<Cause> cause;
  bool is_after_close = false;  // The program had disconnected, and may have freed its memory.
};

// How a QP's sends are faring.
struct Observation {
  uint64_t progress = 0;  // This changes whenever the peer has taken something.
  std::optional<Evidence> waiting;
};

// The worker or simulator that runs a QP. These methods must not call back into the QP.
class QpOwner {
 public:
  virtual ~QpOwner() = default;

  // Asks for a call to Transmit.
  virtual void Wake() = 0;
  virtual void OnStateChange(ibv_qp_state state) = 0;
  virtual void OnEvent(ibv_event_type event) = 0;
  // Explains an error completion or event, for the log.
  virtual void OnFailure(ibv_wc_status status, const Explanation& explanation) = 0;
  // The QP has dropped what is being delivered to it, and has counted that.
  virtual void OnDrop(PortCounter /*reason*/, uint32_t /*packets*/) {}
  // The ACK timeout has expired twice in a row, so the QP may soon fail.
  virtual void OnRetrying() {}
  // The peer keeps repeating what the QP has acknowledged.
  virtual void OnPeerRepeating() {}
  // Precedes the completion of the first WR that has moved a message, even an unsignalled one.
  virtual void OnFirstSuccess() {}
  // An XRC target is about to use this SRQ's memory. Returns null if its XRC domain lacks the SRQ.
  virtual const XrcSrq* SelectSrq(uint32_t /*number*/) { return nullptr; }
};

struct QpParts {
  wire::QpNumber number;
  ibv_qp_type type;
  bool signal_all;
  bool shares_receive_queue;
  Domain domain;
  uint32_t receive_pd;  // An SRQ has a PD of its own.
  SendQueue& send_queue;
  std::reference_wrapper<ReceiveQueue> receive_queue;
  CompletionQueue& send_cq;
  std::reference_wrapper<CompletionQueue> receive_cq;
  QpOwner& owner;
  PortCounters& counters;
};

// The part of a QP that all transports share: its state (IBTA 10.3.1), queues, completions, and the
// flush after an error. A subclass adds the packets. One thread at a time uses a QP.
class QueuePair {
 public:
  explicit QueuePair(const QpParts& parts) : parts_(parts) {}
  QueuePair(QueuePair&&) = delete;
  virtual ~QueuePair() = default;

  // The owner calls these.

  // Sends up to about `budget` packets, and returns how many. If fewer, the QP has no more to send
  // until it wakes its owner or the application posts.
  virtual uint32_t Transmit(Time now, uint32_t budget);
  // An owner that also runs the QP's peer may call this before each Transmit. It carries out WRs
  // with no packet (see DirectTransfer), and returns how much of the budget that used. Transmit
  // then sends only the WR that it declined, if any, so that those behind it need no packets
  // either.
  uint32_t TransferDirectly(QueuePair& peer, uint32_t budget);
  // Lets the next Transmit send as packets whatever TransferDirectly has left.
  void AllowPackets() { gate_ = Gate::kOpen; }
  // Lets the next Transmit send so many packets without waiting for other QPs.
  virtual void BypassSharedWindow(uint32_t /*packets*/) {}
  // The QP gets no turn, packet or timer for a while, so it gives back what other QPs could use.
  virtual void OnSuspended() {}
  // Writes that counted as made are lost, so the QP must not acknowledge what it has received.
  virtual void WithholdAcks() {}
  // The peer's memory may lack what TransferDirectly has copied of the next WR.
  void RestartTransfer() {
    direct_offset_ = 0;
    transferred_ = false;
  }
  // The injector must outlive the QP. Null takes it away.
  void UseFaults(FaultInjector* faults) { faults_ = faults; }
  // Ends the delay of what injected faults are holding in the QP itself.
  virtual void HurryDelayed() {}
  // Returns when OnTimer is due. Any other call can change it.
  virtual Time deadline() const { return kNever; }
  virtual void OnTimer(Time /*now*/) {}

  virtual bool has_sends_in_progress() const = 0;
  // TransferDirectly has copied part of a WR. A QP that drains must finish it, as packets.
  bool has_partial_transfer() const { return direct_offset_ != 0; }

  // Implements ibv_query_qp. RC reports its current PSNs.
  virtual ibv_qp_attr Query() const { return attributes_; }

  // These two are too slow for each turn. Observe also updates the counters.
  virtual void UpdateCounters() {}
  virtual Observation Observe(Time /*now*/) { return {}; }

  // These are for an XRC target, which must have no unflushed writes in the memory that it leaves.
  void UseDomain(const Domain& domain);
  // Makes the SRQ's memory the QP's domain. Returns null if there is no such SRQ.
  const XrcSrq* EnterSrq(uint32_t number);
  // Takes its next receive from the SRQ. Any that it holds must be from there.
  void ReceiveFrom(const XrcSrq& srq);
  // The SRQ is being destroyed, and with it any receive that the QP holds from there.
  void ForgetSrq(const XrcSrq& srq);

  // The transport's requester and responder call these.

  wire::QpNumber number() const { return parts_.number; }
  ibv_qp_type type() const { return parts_.type; }
  bool is_reliable() const { return type() != IBV_QPT_UC && type() != IBV_QPT_UD; }
  bool shares_receive_queue() const { return parts_.shares_receive_queue; }
  ibv_qp_state state() const { return attributes_.qp_state; }
  const ibv_qp_attr& attributes() const { return attributes_; }
  const Domain& domain() const { return parts_.domain; }
  bool is_stalled() const { return parts_.domain.memory.is_stalled(); }
  Accessor accessor() const { return {parts_.domain.pd, parts_.number}; }
  QpOwner& owner() const { return parts_.owner; }
  FaultInjector* faults() const { return faults_; }
  uint32_t send_queue_depth() const { return parts_.send_queue.depth(); }
  PortCounters& counters() const { return parts_.counters; }
  QpCounters& own_counters() { return own_counters_; }
  void Count(PortCounter counter, uint64_t amount = 1) {
    parts_.counters.Add(counter, amount);
    own_counters_.Add(counter, amount);
  }
  void CountDrop(PortCounter reason, uint32_t packets = 1);

  // Fetches the next send WR, if the state allows one to start.
  bool FetchSend(SendRequest& out);
  // Returns whether the attributes of both QPs allow a request that needs this remote access.
  virtual bool MayAsk(const QueuePair& /*peer*/, unsigned /*access*/) const { return false; }
  // Binds or invalidates a window, and sets the request's status.
  void ExecuteLocal(SendRequest& request);
  // Marks a WR as failed. The QP fails once all earlier WRs have completed.
  void Reject(SendRequest& request, ibv_wc_status status, const Explanation& explanation);
  // Completes the oldest request with its status. An error flushes the rest.
  void CompleteSend(const SendRequest& request);

  // Fetches a receive WR, unless the QP holds one already. Returns false if none is posted.
  bool ClaimReceive();
  bool holds_receive() const { return holds_receive_; }
  uint64_t receive_capacity() const;
  [[nodiscard]] ibv_wc_status PlaceInReceive(uint64_t offset, const Pieces& data,
                                             WriteOptions options);
  // Call this once for a receive that is about to succeed. It returns any status that an injected
  // fault fails it with.
  Failure<ibv_wc_status> InjectReceiveFailure() {
    return faults_ != nullptr ? faults_->OnReceive() : Failure<ibv_wc_status>();
  }
  // Completes the held receive. The caller fills in the fields that describe the message.
  void CompleteReceive(ibv_wc completion, bool solicited);

  // Enters the error state and flushes both queues. A receive in use completes with the status.
  void Fail(ibv_wc_status receive_status = IBV_WC_WR_FLUSH_ERR);

 protected:
  // In step, each QP is connected to the other, and no packet that matters is between them.
  enum class Pairing : uint8_t { kApart, kOutOfStep, kInStep };

  // `peer` is of the same transport.
  virtual Pairing PairWith(const QueuePair& /*peer*/) { return Pairing::kApart; }

  // Applies a change that CheckModification allowed.
  void Apply(const ibv_qp_attr& changes, unsigned mask);

  virtual uint32_t SendPackets(Time now, uint32_t budget) = 0;
  // Passes each WR in progress to FlushSend, oldest first, and forgets it.
  virtual void Abandon() = 0;

  void FlushSend(const SendRequest& request, ibv_wc_status status = IBV_WC_WR_FLUSH_ERR);

 private:
  // Which WRs the current Transmit may fetch. If it is kShut, some may be waiting behind others.
  enum class Gate : uint8_t { kOpen, kOneRequest, kShut, kNothingLeft };

  void TakeSend(SendRequest& peeked);
  bool FetchFaultySend(SendRequest& peeked);
  void NoteSuccess();
  void CompleteTransferred();
  void SetState(ibv_qp_state state);
  void Reset();
  void FlushEverything();
  uint32_t FlushQueues(uint32_t limit = 2 * kMaxQueueDepth + 1);
  void PushSend(const SendRequest& request, ibv_wc_status status);
  void Push(CompletionQueue& cq, const ibv_wc& completion, bool solicited);

  QpParts parts_;
  ibv_qp_attr attributes_{};
  uint16_t sends_fetched_ = 0;
  uint16_t sends_completed_ = 0;
  uint32_t direct_offset_ = 0;  // How much of the next WR DirectTransfer has copied.
  bool transferred_ = false;    // It has copied all of it, but the peer had stalled.
  Gate gate_ = Gate::kOpen;
  bool cq_overflowed_ = false;
  bool has_succeeded_ = false;
  bool holds_receive_ = false;
  FaultInjector* faults_ = nullptr;
  QpCounters own_counters_;
  ReceiveRequest receive_;
};

}  // namespace verbsd::verbs
