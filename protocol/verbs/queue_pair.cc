#include "protocol/verbs/queue_pair.h"

#include <algorithm>
#include <memory>

#include "protocol/assert.h"
#include "protocol/verbs/direct_transfer.h"
#include "protocol/verbs/qp_attributes.h"

namespace verbsd::verbs {
namespace {

constexpr auto kWcFlush = static_cast<ibv_wc_opcode>(8);

ibv_wc_opcode CompletionOpcode(Operation operation) {
  switch (operation) {
    case Operation::kWrite:
    case Operation::kWriteWithImmediate:
      return IBV_WC_RDMA_WRITE;
    case Operation::kRead:
      return IBV_WC_RDMA_READ;
    case Operation::kCompareSwap:
      return IBV_WC_COMP_SWAP;
    case Operation::kFetchAdd:
      return IBV_WC_FETCH_ADD;
    case Operation::kLocalInvalidate:
      return IBV_WC_LOCAL_INV;
    case Operation::kBindWindow:
      return IBV_WC_BIND_MW;
    case Operation::kFlush:
      return kWcFlush;
    case Operation::kAtomicWrite:
      return IBV_WC_ATOMIC_WRITE;
    case Operation::kSend:
    case Operation::kSendWithImmediate:
    case Operation::kSendWithInvalidate:
      break;
  }
  return IBV_WC_SEND;
}

}  // namespace

uint32_t QueuePair::Transmit(Time now, uint32_t budget) {
  if (cq_overflowed_ && state() != IBV_QPS_ERR) {
    owner().OnFailure(IBV_WC_GENERAL_ERR, {"its CQ overflowed", Cause::kCqOverflow});
    owner().OnEvent(IBV_EVENT_QP_FATAL);
    Fail();
  }
  if (state() == IBV_QPS_ERR || state() == IBV_QPS_SQE) return FlushQueues(budget);
  if (state() < IBV_QPS_RTR) return 0;
  if (transferred_) CompleteTransferred();

  const uint32_t sent = SendPackets(now, budget);
  if (std::exchange(gate_, Gate::kOpen) == Gate::kShut && !has_sends_in_progress()) owner().Wake();
  // SQD has drained once the messages in progress have completed (IBTA 10.3.1.5).
  if (attributes_.sq_draining && !has_sends_in_progress() && !has_partial_transfer()) {
    attributes_.sq_draining = 0;
    if (attributes_.en_sqd_async_notify) owner().OnEvent(IBV_EVENT_SQ_DRAINED);
  }
  return sent;
}

uint32_t QueuePair::TransferDirectly(QueuePair& peer, uint32_t budget) {
  // The budget is in packets, and a copy of this many bytes counts as one.
  constexpr uint32_t kBytesPerPacket = 2048;
  if (transferred_) CompleteTransferred();
  const Pairing pairing = state() == IBV_QPS_RTS ? PairWith(peer) : Pairing::kApart;
  if (pairing == Pairing::kApart) return 0;
  gate_ = has_sends_in_progress() ? Gate::kShut : Gate::kOneRequest;
  if (gate_ == Gate::kShut || pairing == Pairing::kOutOfStep) return 0;

  uint32_t used = 0;
  for (SendRequest request; used < budget && parts_.send_queue.Peek(request);) {
    if (state() != IBV_QPS_RTS || cq_overflowed_ || peer.cq_overflowed_) return used;
    if (is_stalled() || peer.is_stalled()) return used;
    const uint32_t start = direct_offset_;
    const DirectTransfer::Outcome outcome =
        DirectTransfer(*this, peer, request, direct_offset_, budget * kBytesPerPacket).Execute();
    if (outcome == DirectTransfer::Outcome::kDeclined) return used;
    used += std::max((direct_offset_ - std::min(start, direct_offset_)) / kBytesPerPacket, 1U);
    if (outcome == DirectTransfer::Outcome::kPart) continue;
    // A completion says that the data is in the peer's memory, so it waits for the next turn.
    transferred_ = peer.is_stalled() && request.status == IBV_WC_SUCCESS;
    if (transferred_) return std::min(used, budget);
    TakeSend(request);
    CompleteSend(request);
  }
  gate_ = Gate::kNothingLeft;
  return std::min(used, budget);
}

[[gnu::noinline]] void QueuePair::CompleteTransferred() {
  SendRequest request;
  if (state() == IBV_QPS_ERR || !parts_.send_queue.Peek(request)) return;
  TakeSend(request);
  CompleteSend(request);
}

void QueuePair::Apply(const ibv_qp_attr& changes, unsigned mask) {
  ApplyModification(changes, mask, attributes_);
  if (!(mask & IBV_QP_STATE) || changes.qp_state == state()) return;
  if (changes.qp_state == IBV_QPS_RESET) return Reset();
  if (changes.qp_state == IBV_QPS_ERR) return Fail();
  SetState(changes.qp_state);
  if (state() == IBV_QPS_SQD) {
    attributes_.sq_draining = 1;
    attributes_.en_sqd_async_notify =
        (mask & IBV_QP_EN_SQD_ASYNC_NOTIFY) ? changes.en_sqd_async_notify : 0;
  }
  if (state() >= IBV_QPS_RTS) owner().Wake();
}

void QueuePair::SetState(ibv_qp_state state) {
  attributes_.qp_state = attributes_.cur_qp_state = state;
  attributes_.sq_draining = 0;
  owner().OnStateChange(state);
}

// Outstanding WRs are discarded without completions (IBTA 11.2.5.2).
void QueuePair::Reset() {
  attributes_ = {};
  SetState(IBV_QPS_RESET);
  Abandon();
  parts_.send_queue.Discard();
  sends_completed_ = sends_fetched_;
  RestartTransfer();
  gate_ = Gate::kOpen;
  if (!parts_.shares_receive_queue) parts_.receive_queue.get().Discard();
  holds_receive_ = false;
  cq_overflowed_ = false;
}

[[gnu::noinline]] void QueuePair::Fail(ibv_wc_status receive_status) {
  if (state() == IBV_QPS_ERR) return;
  SetState(IBV_QPS_ERR);
  if (holds_receive_) CompleteReceive({.status = receive_status, .opcode = IBV_WC_RECV}, false);
  FlushEverything();
}

void QueuePair::FlushEverything() {
  Abandon();
  FlushQueues();
  if (parts_.shares_receive_queue) owner().OnEvent(IBV_EVENT_QP_LAST_WQE_REACHED);
}

// Completes WRs with a flush error (IBTA C10-42), and returns how many. The limit keeps an
// application that goes on posting from monopolising the worker.
[[gnu::noinline]] uint32_t QueuePair::FlushQueues(uint32_t limit) {
  VERBSD_ASSERT(state() == IBV_QPS_ERR || state() == IBV_QPS_SQE);
  uint32_t left = limit;
  for (SendRequest request; left > 0 && parts_.send_queue.Peek(request); --left) {
    TakeSend(request);
    FlushSend(request);
  }
  for (; left > 0 && state() == IBV_QPS_ERR; --left) {
    if (parts_.shares_receive_queue ? !holds_receive_ : !ClaimReceive()) break;
    CompleteReceive({.status = IBV_WC_WR_FLUSH_ERR, .opcode = IBV_WC_RECV}, false);
  }
  if (left == 0) owner().Wake();
  return limit - left;
}

void QueuePair::TakeSend(SendRequest& peeked) {
  parts_.send_queue.Pop();
  peeked.sequence = sends_fetched_++;
  RestartTransfer();
}

bool QueuePair::FetchSend(SendRequest& out) {
  const bool may_start =
      state() == IBV_QPS_RTS || (state() == IBV_QPS_SQD && has_partial_transfer());
  if (!may_start || gate_ >= Gate::kShut || !parts_.send_queue.Peek(out)) return false;
  if (faults_ != nullptr && out.status == IBV_WC_SUCCESS) [[unlikely]]
    return FetchFaultySend(out);
  TakeSend(out);
  if (gate_ == Gate::kOneRequest) gate_ = Gate::kShut;
  if (out.status != IBV_WC_SUCCESS) owner().OnFailure(out.status, "a work request is malformed");
  return true;
}

// A QP that has faults makes no direct transfers, so its gate is free to hold a WR back.
[[gnu::noinline]] bool QueuePair::FetchFaultySend(SendRequest& peeked) {
  const std::optional<ibv_wc_status> status = faults_->OnSend(peeked, has_sends_in_progress());
  if (!status) {
    if (has_sends_in_progress()) gate_ = Gate::kShut;
    return false;
  }
  TakeSend(peeked);
  if (*status != IBV_WC_SUCCESS) Reject(peeked, *status, kInjectedFault);
  return true;
}

[[gnu::noinline]] void QueuePair::NoteSuccess() {
  has_succeeded_ = true;
  owner().OnFirstSuccess();
}

[[gnu::noinline]] void QueuePair::ExecuteLocal(SendRequest& request) {
  KeyTable& keys = domain().keys;
  const auto failure = request.operation == Operation::kBindWindow
                           ? keys.Bind(accessor(), request.bind)
                           : keys.Invalidate(accessor(), request.key_to_invalidate());
  if (failure) Reject(request, IBV_WC_MW_BIND_ERR, *failure);
}

void QueuePair::Reject(SendRequest& request, ibv_wc_status status, const Explanation& explanation) {
  request.status = status;
  owner().OnFailure(status, explanation);
}

[[gnu::noinline]] void QueuePair::CountDrop(PortCounter reason, uint32_t packets) {
  Count(reason, packets);
  owner().OnDrop(reason, packets);
}

void QueuePair::CompleteSend(const SendRequest& request) {
  VERBSD_ASSERT(state() == IBV_QPS_RTS || state() == IBV_QPS_SQD);
  if (request.status == IBV_WC_SUCCESS) {
    if (request.is_send()) Count(PortCounter::kRdmaSends);
    if (!has_succeeded_ && !request.is_local()) NoteSuccess();
    return PushSend(request, IBV_WC_SUCCESS);
  }
  // An error moves RC and XRC to ERR, and others to SQE (IBTA 10.3.1). The state changes first,
  // because an application that sees the completion may query it at once.
  SetState(is_reliable() ? IBV_QPS_ERR : IBV_QPS_SQE);
  PushSend(request, request.status);
  if (is_reliable()) return FlushEverything();
  FlushQueues();
}

void QueuePair::FlushSend(const SendRequest& request, ibv_wc_status status) {
  if (state() == IBV_QPS_RESET) return;
  if (status == IBV_WC_WR_FLUSH_ERR) Count(PortCounter::kReqCqeFlushError);
  PushSend(request, status);
}

void QueuePair::PushSend(const SendRequest& request, ibv_wc_status status) {
  VERBSD_ASSERT(request.sequence == sends_completed_ && sends_completed_ != sends_fetched_);
  ++sends_completed_;
  // The slot is freed first, so that whoever sees the completion can post again.
  parts_.send_queue.Release();
  if (status != IBV_WC_SUCCESS) {
    Count(PortCounter::kReqCqeError);
  } else if (!parts_.signal_all && !(request.flags & IBV_SEND_SIGNALED)) {
    return;
  }
  Push(parts_.send_cq,
       {.wr_id = request.wr_id,
        .status = status,
        .opcode = CompletionOpcode(request.operation),
        .byte_len = request.length,
        .qp_num = ToInteger(number())},
       false);
}

// A Domain has references, so it cannot be assigned.
void QueuePair::UseDomain(const Domain& domain) { std::construct_at(&parts_.domain, domain); }

[[gnu::noinline]] const XrcSrq* QueuePair::EnterSrq(uint32_t number) {
  const XrcSrq* srq = owner().SelectSrq(number);
  if (srq != nullptr) UseDomain(srq->domain);
  return srq;
}

void QueuePair::ReceiveFrom(const XrcSrq& srq) {
  VERBSD_ASSERT(!holds_receive_ || &parts_.receive_queue.get() == &srq.queue);
  parts_.receive_pd = srq.domain.pd;
  parts_.receive_queue = srq.queue;
  parts_.receive_cq = srq.cq;
}

void QueuePair::ForgetSrq(const XrcSrq& srq) {
  if (&parts_.receive_queue.get() == &srq.queue) holds_receive_ = false;
}

bool QueuePair::ClaimReceive() {
  if (!holds_receive_) holds_receive_ = parts_.receive_queue.get().Fetch(receive_);
  return holds_receive_;
}

uint64_t QueuePair::receive_capacity() const {
  uint64_t capacity = 0;
  for (const ibv_sge& sge : receive_.sges()) capacity += sge.length;
  return std::min<uint64_t>(capacity, kMaxMessageSize);
}

ibv_wc_status QueuePair::PlaceInReceive(uint64_t offset, const Pieces& data, WriteOptions options) {
  VERBSD_ASSERT(holds_receive_);
  return Scatter({domain().memory, domain().keys, parts_.receive_pd}, receive_.sges(), offset, data,
                 options);
}

void QueuePair::CompleteReceive(ibv_wc completion, bool solicited) {
  VERBSD_ASSERT(holds_receive_);
  holds_receive_ = false;
  if (!has_succeeded_ && completion.status == IBV_WC_SUCCESS) NoteSuccess();
  completion.wr_id = receive_.wr_id;
  completion.qp_num = ToInteger(number());
  completion.status == IBV_WC_SUCCESS ? Count(PortCounter::kRdmaRecvs)
                                      : Count(PortCounter::kRespCqeError);
  if (completion.status == IBV_WC_WR_FLUSH_ERR) Count(PortCounter::kRespCqeFlushError);
  if (completion.status == IBV_WC_LOC_LEN_ERR) Count(PortCounter::kRespLocalLengthError);
  Push(parts_.receive_cq, completion, solicited);
}

void QueuePair::Push(CompletionQueue& cq, const ibv_wc& completion, bool solicited) {
  if (cq.Push(completion, solicited || completion.status != IBV_WC_SUCCESS)) return;
  // The caller is still using the queues, so the next Transmit fails the QP.
  cq_overflowed_ = true;
  if (state() != IBV_QPS_ERR) owner().Wake();
}

}  // namespace verbsd::verbs
