#pragma once

#include <infiniband/verbs.h>

#include <cstdint>

#include "protocol/counters.h"
#include "protocol/time.h"
#include "protocol/verbs/queues.h"
#include "protocol/verbs/scatter_gather.h"
#include "protocol/verbs/work_request.h"

namespace verbsd::verbs {

// Whoever runs a QP: a worker, or the simulator. None of these may call back into the QP.
class QpOwner {
 public:
  virtual ~QpOwner() = default;

  // Asks for a call to Transmit.
  virtual void Wake() = 0;
  virtual void OnStateChange(ibv_qp_state state) = 0;
  virtual void OnEvent(ibv_event_type event) = 0;
  // Explains an error completion or event, for the log.
  virtual void OnFailure(ibv_wc_status status, const char* why) = 0;
};

struct QpParts {
  wire::QpNumber number;
  ibv_qp_type type;
  bool signal_all;
  bool shares_receive_queue;
  Domain domain;
  uint32_t receive_pd;  // An SRQ has a PD of its own.
  SendQueue& send_queue;
  ReceiveQueue& receive_queue;
  CompletionQueue& send_cq;
  CompletionQueue& receive_cq;
  QpOwner& owner;
  PortCounters& counters;
};

// What every transport's QP has: its state, its queues, completions, and the flush after an error.
// A transport adds the packets. One thread at a time uses a QP.
class QueuePair {
 public:
  explicit QueuePair(const QpParts& parts) : parts_(parts) {}
  QueuePair(const QueuePair&) = delete;
  QueuePair& operator=(const QueuePair&) = delete;
  virtual ~QueuePair() = default;

  // For the owner.

  // Sends up to about `budget` packets. Returns how many; if it is less, the QP has no more to send
  // until it wakes its owner or the application posts.
  virtual uint32_t Transmit(Time now, uint32_t budget);
  // Lets the next Transmit send so many packets without waiting for other QPs.
  virtual void JumpQueue(uint32_t /*packets*/) {}
  // When to call OnTimer. Any other call can move it.
  virtual Time deadline() const { return kNever; }
  virtual void OnTimer(Time /*now*/) {}

  virtual bool has_sends_in_progress() const = 0;

  // The attributes. RC gives its PSNs as they stand now.
  virtual ibv_qp_attr Query() const { return attributes_; }

  // For the transport's parts.

  wire::QpNumber number() const { return parts_.number; }
  ibv_qp_type type() const { return parts_.type; }
  ibv_qp_state state() const { return attributes_.qp_state; }
  const ibv_qp_attr& attributes() const { return attributes_; }
  const Domain& domain() const { return parts_.domain; }
  Accessor accessor() const { return {parts_.domain.pd, parts_.number}; }
  QpOwner& owner() const { return parts_.owner; }
  uint32_t send_queue_depth() const { return parts_.send_queue.depth(); }
  PortCounters& counters() const { return parts_.counters; }
  void Count(PortCounter counter, uint64_t amount = 1) { parts_.counters.Add(counter, amount); }

  // Takes a new request, if the state allows one to start.
  bool FetchSend(SendRequest& out);
  // Binds or invalidates a window, and sets the request's status.
  void ExecuteLocal(SendRequest& request);
  // Marks a request as failed. The QP fails when its turn to complete comes.
  void Reject(SendRequest& request, ibv_wc_status status, const char* why);
  // Completes the oldest request with its status. An error flushes the rest.
  void CompleteSend(const SendRequest& request);

  // Makes sure that the QP holds a receive to place a message in. False if none is posted.
  bool ClaimReceive();
  bool holds_receive() const { return holds_receive_; }
  uint64_t receive_capacity() const;
  [[nodiscard]] ibv_wc_status PlaceInReceive(uint64_t offset, Bytes data, uint32_t tag);
  // Completes the receive it holds. The caller fills in what describes the message.
  void CompleteReceive(ibv_wc completion, bool solicited);

  // Enters the error state and flushes both queues. A receive in use completes with the status.
  void Fail(ibv_wc_status receive_status = IBV_WC_WR_FLUSH_ERR);

 protected:
  // Applies a change that CheckModification allowed.
  void Apply(const ibv_qp_attr& changes, unsigned mask);

  virtual uint32_t SendPackets(Time now, uint32_t budget) = 0;
  // Gives up the requests in progress, oldest first, through FlushSend unless the QP is in reset.
  virtual void Abandon() = 0;

  void FlushSend(const SendRequest& request, ibv_wc_status status = IBV_WC_WR_FLUSH_ERR);

 private:
  void SetState(ibv_qp_state state);
  void Reset();
  void FlushEverything();
  uint32_t FlushQueues(uint32_t most = 2 * kMaxQueueDepth + 1);
  void PushSend(const SendRequest& request, ibv_wc_status status);
  void Push(CompletionQueue& cq, const ibv_wc& completion, bool solicited);

  QpParts parts_;
  ibv_qp_attr attributes_{};
  uint16_t sends_fetched_ = 0;
  uint16_t sends_completed_ = 0;
  bool cq_overflowed_ = false;
  bool holds_receive_ = false;
  ReceiveRequest receive_;
};

}  // namespace verbsd::verbs
