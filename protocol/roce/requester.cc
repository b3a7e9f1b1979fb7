#include "protocol/roce/requester.h"

#include "protocol/assert.h"
#include "protocol/roce/segmenter.h"

namespace verbsd::roce {
namespace {

using verbs::Operation;
using wire::NakCode;
using wire::Opcode;

constexpr uint8_t kRetryForever = 7;

// The leg makes room whether or not RC moves on, and PSNs compare only within half their range.
constexpr uint32_t kMostInFlight = 1 << 22;

}  // namespace

uint64_t Requester::Work::ReadsBefore(wire::Psn psn) const {
  if (!request.awaits_response()) return reads_before;
  return reads_before + static_cast<uint64_t>(psn - first) / kReadChunk;
}

void Requester::Start(wire::Psn first_psn) {
  unacked_ = written_off_ = next_ = unsent_ = unassigned_ = first_psn;
  leg_end_ = standard_end_ = carried_out_ = first_psn;
  retries_ = rnr_retries_ = 0;
}

void Requester::JoinPath() {
  share_.emplace(qp_.port().WindowTo(qp_.path().destination), qp_.owner());
  window_ = {};
  round_trip_ = {};
  probes_ = 0;
}

void Requester::Stop(absl::FunctionRef<void(const verbs::SendRequest&)> flush) {
  if (std::exchange(unflushed_, false)) (void)qp_.domain().memory.Flush();
  for (const Work& work : works_) flush(work.request);
  works_.clear();
  cursor_ = 0;
  unacked_ = unsent_ = unassigned_ = next_;
  rnr_until_ = timed_since_ = kNever;
  went_back_ = stalled_ = false;
  share_.reset();
}

// Sending.

uint32_t Requester::Transmit(Time now, uint32_t budget) {
  now_ = now;
  if (in_flight() == 0) last_progress_ = now;
  if (held() == 0) held_since_ = now;
  uint32_t sent = 0;
  while (sent < budget && rnr_until_ == kNever) {
    Work* work = NextWork();
    const uint32_t count = work != nullptr ? Issue(*work, budget - sent) : 0;
    Retire();
    if (count == 0) break;
    sent += count;
  }
  VERBSD_ASSERT(unacked_ <= next_ && next_ <= unsent_ && unsent_ <= unassigned_);
  if (share_) share_->EndTurn();
  return sent;
}

bool Requester::NextTakesReceive() {
  const Work* work = NextWork();
  return work != nullptr &&
         (work->request.is_send() || work->request.operation == Operation::kWriteWithImmediate);
}

Requester::Work* Requester::NextWork() {
  if (cursor_ < works_.size()) return &works_[cursor_];
  Work work{.first = unassigned_, .end = unassigned_, .reads_before = reads_assigned_};
  if (works_.size() == kMostRequests || !qp_.FetchSend(work.request)) return nullptr;
  // Most of many QPs never have more than a few in progress.
  if (works_.full()) works_.set_capacity(std::max<size_t>(2 * works_.size(), 4));

  const verbs::SendRequest& request = work.request;
  const bool segmented =
      request.is_send() || request.is_write() || request.operation == Operation::kRead;
  const uint32_t packets = segmented ? qp_.PacketsFor(request.length) : !request.is_local();
  if (request.awaits_response()) reads_assigned_ += (packets + kReadChunk - 1) / kReadChunk;
  unassigned_ = work.end = work.first + packets;
  works_.push_back(work);
  return &works_.back();
}

// Moves a request on, as far as it may go. Returns the budget that it used: none if it must wait.
uint32_t Requester::Issue(Work& work, uint32_t budget) {
  verbs::SendRequest& request = work.request;
  if (request.status != IBV_WC_SUCCESS || in_flight() >= kMostInFlight) return 0;
  const uint64_t reads = work.ReadsBefore(next_) - works_.front().ReadsBefore(unacked_);
  if ((request.flags & IBV_SEND_FENCE) && next_ == work.first && reads > 0) return 0;

  if (request.is_local()) {
    if (!std::exchange(work.executed, true)) qp_.ExecuteLocal(request);
    if (request.status == IBV_WC_SUCCESS) ++cursor_;
    return 1;
  }
  VERBSD_ASSERT(work.first <= next_ && next_ < work.end);
  const unsigned read_limit = std::max<unsigned>(qp_.attributes().max_rd_atomic, 1);
  if (request.awaits_response() && reads >= read_limit) return 0;
  bulk::Sender* leg = LegFor(work);
  if (leg != nullptr && !FitsOnLeg(request)) {
    if (in_flight() > 0) return 0;
    leg = nullptr;
  }
  const uint32_t room = leg != nullptr ? std::min(budget, leg->Room()) : Room(budget);
  if (room == 0) return 0;

  const bool again = next_ < unsent_;
  const uint32_t psns = Send(work, next_, room, leg);
  const uint32_t sent = request.awaits_response() ? 1 : psns;
  if (again) {
    qp_.Count(PortCounter::kRetransmittedPkts, sent);
  } else if (timed_since_ == kNever && leg == nullptr) {
    timed_ = next_ + sent - 1;
    timed_since_ = now_;
  }
  next_ += psns;
  unsent_ = std::max(unsent_, next_);
  (leg != nullptr ? leg_end_ : standard_end_) = next_;
  if (leg != nullptr) written_off_ = next_;  // The leg has a window of its own.
  quiet_since_ = now_;
  if (next_ == work.end) ++cursor_;
  UpdateShare();
  return sent;
}

// Bulk data goes on the leg. So does whatever follows it, which could otherwise overtake it.
bulk::Sender* Requester::LegFor(const Work& work) {
  const bool is_bulk = work.end - work.first >= bulk::Leg::kLeastPackets && !work.request.is_send();
  if (!is_bulk && unacked_ >= leg_end_) return nullptr;
  bulk::Sender* leg = leg_.sender();
  if (leg == nullptr) leg_.Offer(now_);
  if (leg == nullptr || leg->stalled()) return nullptr;
  // A retry must not wait for a leg that may be stuck: with nothing in flight, no timer runs.
  return went_back_ && in_flight() == 0 && (stalled_ || leg->Room() == 0) ? nullptr : leg;
}

// Over IPv6, a full WRITE Only with Immediate leaves no room for a BETH.
bool Requester::FitsOnLeg(const verbs::SendRequest& request) const {
  return request.operation != Operation::kWriteWithImmediate || qp_.path().destination.is_v4() ||
         request.length > qp_.mtu() || request.length + sizeof(wire::Beth) <= qp_.mtu();
}

uint32_t Requester::Room(uint32_t budget) {
  if (in_flight() >= window_.packets() || (stalled_ && held() > 0)) return 0;
  return std::min({stalled_ ? 1 : budget, window_.packets() - in_flight(), share_->Request()});
}

// Sends up to `count` packets from `psn` on. Returns the PSNs that they, or their responses, take.
uint32_t Requester::Send(Work& work, wire::Psn psn, uint32_t count, bulk::Sender* leg) {
  if (work.request.awaits_response()) return SendReadOrAtomic(work, psn, leg);
  return SendSegments(qp_, work.request, static_cast<uint32_t>(psn - work.first),
                      std::min(count, static_cast<uint32_t>(work.end - psn)), psn, leg);
}

void Requester::Resend(const bulk::Sender::Run& lost) {
  const wire::Psn psn = wire::RestorePsn(lost.psn, unacked_);
  if (psn < unacked_ || psn >= unsent_) return;
  Work& work = WorkAt(psn);
  if (work.request.status == IBV_WC_SUCCESS) Send(work, psn, lost.count, leg_.sender());
}

uint32_t Requester::SendReadOrAtomic(Work& work, wire::Psn psn, bulk::Sender* leg) {
  verbs::SendRequest& request = work.request;
  const verbs::RemoteAccess& remote = request.remote;
  wire::Packet packet = qp_.NewPacket(Opcode::kReadRequest, psn);
  packet.ack_request = leg == nullptr;
  packet.reth = {remote.address, remote.rkey, request.length};
  uint32_t responses = 1;
  uint32_t payload_size = 0;

  switch (request.operation) {
    case Operation::kCompareSwap:
      packet.opcode = Opcode::kCompareSwap;
      packet.atomic = {remote.address, remote.rkey, remote.swap, remote.compare_or_add};
      break;
    case Operation::kFetchAdd:
      packet.opcode = Opcode::kFetchAdd;
      packet.atomic = {remote.address, remote.rkey, remote.compare_or_add, 0};
      break;
    case Operation::kFlush:
      packet.opcode = Opcode::kFlush;
      packet.feth.level_and_type =
          static_cast<uint8_t>((remote.flush_level & 3) << 4 | (remote.flush_type & 0xf));
      break;
    case Operation::kAtomicWrite:
      packet.opcode = Opcode::kAtomicWrite;
      payload_size = request.length;
      break;
    default: {
      // Chunks end at fixed places: a repeated request must lie within the one it repeats.
      const auto index = static_cast<uint32_t>(psn - work.first);
      const uint32_t offset = index * qp_.mtu();
      responses = std::min(kReadChunk - index % kReadChunk, static_cast<uint32_t>(work.end - psn));
      packet.reth.virtual_address = remote.address + offset;
      packet.reth.dma_length = std::min(responses * qp_.mtu(), request.length - offset);
    }
  }

  if (leg != nullptr) leg->Label(packet);
  verbs::Gather data(qp_.domain(), request, 0, payload_size);
  if (qp_.port().Send(qp_.path(), packet, payload_size,
                      [&](auto out) { return data.CopyTo(out); })) {
    return responses;
  }
  qp_.Reject(request, IBV_WC_LOC_PROT_ERR, verbs::kBadGatherList);
  return 0;
}

// Responses.

void Requester::OnResponse(Time now, const wire::Packet& packet) {
  now_ = now;
  const wire::Psn psn = wire::RestorePsn(packet.psn, unacked_);
  if (psn < unacked_ || psn >= unsent_) return qp_.Count(PortCounter::kDropStaleResponse);
  qp_.owner().Wake();
  if (packet.opcode == Opcode::kAcknowledge) return OnAcknowledge(psn, packet.aeth);
  if (AcknowledgeBefore(psn)) OnData(packet);
  CatchUp();
}

void Requester::OnCarriedOut(Time now, uint32_t before_psn) {
  now_ = now;
  const wire::Psn psn = wire::RestorePsn(before_psn, unacked_);
  if (psn <= unsent_) carried_out_ = std::max(carried_out_, psn);
  CatchUp();
}

void Requester::CatchUp() {
  while (unacked_ < carried_out_ && !idle() && !works_.front().request.awaits_response()) {
    Advance(std::min(carried_out_, works_.front().end));
  }
}

// Only for the oldest request, since READs can share a buffer, and never its last packet.
bool Requester::PlaceEarly(const wire::Packet& packet) {
  if (idle()) return false;
  const Work& work = works_.front();
  const wire::Psn psn = wire::RestorePsn(packet.psn, unacked_);
  if (work.request.operation != Operation::kRead || psn <= unacked_ ||
      psn >= std::min(work.end - 1, unsent_) || packet.payload.size() != qp_.mtu()) {
    return false;
  }
  unflushed_ = true;
  return verbs::Scatter(qp_.domain(), work.request.sges, (psn - work.first) * qp_.mtu(),
                        packet.payload, 0) == IBV_WC_SUCCESS;
}

void Requester::OnAcknowledge(wire::Psn psn, const wire::Aeth& aeth) {
  using enum wire::Aeth::Kind;
  if (aeth.kind() == kReserved) return qp_.Count(PortCounter::kDropBadOpcode);
  // A NAK acknowledges the packets before the one it names.
  if (!AcknowledgeBefore(aeth.kind() == kAck ? psn + 1 : psn) || aeth.kind() == kAck) return;
  if (aeth.kind() == kRnrNak) return OnRnrNak(aeth);

  switch (aeth.nak_code()) {
    case NakCode::kSequenceError:
      qp_.Count(PortCounter::kPacketSeqErr);
      if (!went_back_) Retry();
      return;
    case NakCode::kInvalidRequest:
      qp_.Count(PortCounter::kReqRemoteInvalidRequest);
      return FailOldest(IBV_WC_REM_INV_REQ_ERR,
                        "the peer's receive is too short, its QP's access flags or "
                        "max_dest_rd_atomic forbid the request, or its path MTU differs");
    case NakCode::kRemoteAccessError:
      qp_.Count(PortCounter::kReqRemoteAccessErrors);
      return FailOldest(IBV_WC_REM_ACCESS_ERR, "the rkey does not allow that access to that range");
    case NakCode::kRemoteOperationalError:
      return FailOldest(IBV_WC_REM_OP_ERR, "the peer could not use the receive it had posted");
  }
  FailOldest(IBV_WC_BAD_RESP_ERR, "the peer sent a NAK with a reserved code");
}

void Requester::OnRnrNak(const wire::Aeth& aeth) {
  qp_.Count(PortCounter::kRnrNakRetryErr);
  if (rnr_until_ != kNever) return;
  const uint8_t limit = qp_.attributes().rnr_retry;
  if (limit != kRetryForever && rnr_retries_++ >= limit) {
    qp_.Count(PortCounter::kReqRnrRetriesExceeded);
    return FailOldest(IBV_WC_RNR_RETRY_EXC_ERR, "the peer has no receive posted");
  }
  retries_ = 0;
  rnr_until_ = now_ + aeth.rnr_wait();
  GoBack();
}

// Takes the response whose PSN is `unacked_`. First, middle and last are not checked: they depend
// on which of our attempts it answers.
void Requester::OnData(const wire::Packet& packet) {
  const Work& work = works_.front();
  const verbs::SendRequest& request = work.request;
  const bool atomic = packet.opcode == Opcode::kAtomicAcknowledge;
  const uint32_t offset = static_cast<uint32_t>(unacked_ - work.first) * qp_.mtu();
  const uint32_t size =
      request.operation == Operation::kRead ? std::min(qp_.mtu(), request.length - offset) : 0;
  if (!request.awaits_response() || atomic != request.is_atomic() ||
      packet.payload.size() != size) {
    return FailOldest(IBV_WC_BAD_RESP_ERR,
                      "a response does not fit its request: the peer's path MTU may differ");
  }

  if (!packet.placed) {
    const uint64_t value = packet.original_value;
    unflushed_ = true;
    const ibv_wc_status status = verbs::Scatter(qp_.domain(), request.sges, offset,
                                                atomic ? AsBytes(value) : packet.payload, 0);
    if (status != IBV_WC_SUCCESS) return FailOldest(status, verbs::kBadScatterList);
  }
  if (unacked_ + 1 == work.end) EndReceiveBatch();
  if (!idle()) Advance(unacked_ + 1);
}

// Only the oldest request can have data that is not in memory, since completing it flushes.
void Requester::EndReceiveBatch() {
  if (std::exchange(unflushed_, false) && qp_.domain().memory.Flush().failed()) {
    FailOldest(IBV_WC_LOC_PROT_ERR, verbs::kBadScatterList);
  }
}

// False if that would skip a response that never came, which implies a NAK, or the QP has failed.
bool Requester::AcknowledgeBefore(wire::Psn psn) {
  while (!idle() && unacked_ < psn) {
    const Work& oldest = works_.front();
    if (oldest.request.awaits_response()) {
      if (!went_back_) {
        qp_.Count(PortCounter::kImpliedNakSeqErr);
        Retry();
      }
      return false;
    }
    Advance(std::min(psn, oldest.end));
  }
  return !idle();
}

void Requester::Advance(wire::Psn psn) {
  VERBSD_ASSERT(unacked_ <= psn && psn <= unsent_);
  if (psn > timed_ && timed_since_ != kNever) {
    round_trip_.Add(now_ - std::exchange(timed_since_, kNever));
    probes_ = 0;
  }
  window_.OnAcknowledged(static_cast<uint32_t>(psn - unacked_));
  unacked_ = psn;
  next_ = std::max(next_, psn);
  last_progress_ = held_since_ = quiet_since_ = now_;
  rnr_until_ = kNever;
  retries_ = rnr_retries_ = 0;
  went_back_ = stalled_ = false;
  UpdateShare();
  Retire();
}

// Completes, in order, the requests that are over.
void Requester::Retire() {
  VERBSD_ASSERT(cursor_ <= works_.size() && works_.size() <= kMostRequests);
  while (!idle()) {
    const Work& oldest = works_.front();
    const bool done = oldest.request.is_local() ? oldest.executed : oldest.end <= unacked_;
    if (!done && oldest.request.status == IBV_WC_SUCCESS) return;
    const verbs::SendRequest request = oldest.request;
    works_.pop_front();
    if (cursor_ > 0) --cursor_;
    qp_.CompleteSend(request);
  }
}

// Recovery.

// The silence may be only a peer that is off its core, so this does not go back, and is not one of
// the retries. The oldest packet draws an answer whatever was lost. If more is missing after it,
// the newest then draws a NAK.
void Requester::Probe() {
  qp_.Count(PortCounter::kRoceAdpRetrans);
  quiet_since_ = now_;
  timed_since_ = kNever;
  if (probes_ < UINT8_MAX) ++probes_;
  const auto resend = [this](Work& work, wire::Psn psn) {
    if (work.request.status != IBV_WC_SUCCESS || Send(work, psn, 1, nullptr) == 0) return;
    qp_.Count(PortCounter::kRetransmittedPkts);
  };
  resend(WorkAt(unacked_), unacked_);
  Work& newest = WorkAt(next_ - 1);
  if (in_flight() > 1 && !newest.request.awaits_response()) resend(newest, next_ - 1);
}

void Requester::Retry() {
  window_.OnLoss();
  round_trip_.OnLoss();
  if (retries_++ < qp_.attributes().retry_cnt) return GoBack();
  qp_.Count(PortCounter::kReqTransportRetriesExceeded);
  FailOldest(IBV_WC_RETRY_EXC_ERR,
             "the peer does not answer: it is gone or unreachable, its QP is not ready, "
             "or the two ends disagree on GID, QP number or PSN");
}

void Requester::GoBack() {
  next_ = written_off_ = unacked_;
  cursor_ = 0;
  went_back_ = true;
  timed_since_ = kNever;
  UpdateShare();
}

void Requester::FailOldest(ibv_wc_status status, const char* why) {
  if (std::exchange(unflushed_, false)) (void)qp_.domain().memory.Flush();
  qp_.Reject(works_.front().request, status, why);
  Retire();
}

Requester::Work& Requester::WorkAt(wire::Psn psn) {
  VERBSD_ASSERT(unacked_ <= psn && psn < unsent_);
  return *std::ranges::upper_bound(works_, psn, {}, &Work::end);
}

Time Requester::ack_deadline() const {
  const uint8_t timeout = qp_.attributes().timeout;
  return timeout == 0 ? kNever : last_progress_ + IbTimeout(std::max(timeout, kMinTimeout));
}

Time Requester::stall_deadline() const {
  return held() == 0 ? kNever : held_since_ + round_trip_.StallTime();
}

// A QP that may never send a packet again sends no probe either.
Time Requester::probe_deadline() const {
  if (qp_.attributes().timeout == 0 || qp_.attributes().retry_cnt == 0) return kNever;
  // One end of the leg or the other has its own timer running.
  const bulk::Sender* leg = unacked_ < leg_end_ ? leg_.sender() : nullptr;
  const bool response_on_leg =
      works_.front().request.awaits_response() && unacked_ >= standard_end_;
  if (leg != nullptr && (!leg->idle() || response_on_leg)) return kNever;
  return quiet_since_ + round_trip_.ProbeWait(probes_);
}

Time Requester::deadline() const {
  if (in_flight() == 0) return rnr_until_;
  return std::min({ack_deadline(), stall_deadline(), probe_deadline()});
}

void Requester::OnTimer(Time now) {
  if (now < deadline()) return;
  now_ = now;
  qp_.owner().Wake();
  if (std::exchange(rnr_until_, kNever) != kNever) return;
  if (now < std::min(ack_deadline(), stall_deadline())) return Probe();
  stalled_ = true;
  written_off_ = next_;
  UpdateShare();
  if (now < ack_deadline()) return;
  qp_.Count(PortCounter::kLocalAckTimeoutErr);
  if (bulk::Sender* leg = leg_.sender()) leg->Rouse();
  Retry();
}

}  // namespace verbsd::roce
