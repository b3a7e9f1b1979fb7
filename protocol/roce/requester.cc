#include "protocol/roce/requester.h"

#include <algorithm>

#include "protocol/assert.h"
#include "protocol/roce/segmenter.h"

namespace verbsd::roce {
namespace {

using verbs::Operation;
using wire::NakCode;
using wire::Opcode;

constexpr uint8_t kRetryForever = 7;  // An RNR retry count of 7 is infinite (IBTA C9-132).
constexpr Duration kMaxRnrBackoff = std::chrono::milliseconds(128);

// PSNs compare only within half their range (IBTA C9-61), and the leg's grants do not bound them.
constexpr uint32_t kMaxInFlight = 1 << 22;

// The buffer grows on demand, because most QPs have only a few requests in progress.
template <typename T>
void PushBack(boost::circular_buffer<T>& buffer, const T& value) {
  if (buffer.full()) buffer.set_capacity(std::max<size_t>(2 * buffer.size(), 4));
  buffer.push_back(value);
}

// One NAK code covers several errors, but only some can apply to a request.
const char* ExplainInvalidRequest(const QueuePair& qp, const verbs::SendRequest& request) {
  if (qp.type() == IBV_QPT_XRC_SEND) {
    return "the peer's XRC domain lacks the SRQ, or its QP or receive cannot take the request";
  }
  // A message that is no longer than the smallest MTU is one packet whatever the peer's MTU is.
  const bool mtu_matters = request.length > verbs::MtuBytes(IBV_MTU_256);
  if (request.is_send()) {
    return mtu_matters ? "the peer's receive is shorter than the SEND, or its path MTU differs"
                       : "the peer's receive is shorter than the SEND";
  }
  if (request.is_write()) {
    return mtu_matters ? "the peer's QP lacks IBV_ACCESS_REMOTE_WRITE, or its path MTU differs"
                       : "the peer's QP lacks IBV_ACCESS_REMOTE_WRITE";
  }
  if (request.is_atomic() && request.remote.address % sizeof(uint64_t) != 0) {
    return "the address of an atomic is not aligned to 8 bytes";
  }
  return "the access flags or the max_dest_rd_atomic of the peer's QP forbid the request";
}

}  // namespace

void Requester::Start(wire::Psn first_psn) {
  unacked_ = next_ = unsent_ = unassigned_ = peer_executed_psn_ = first_psn;
  retries_ = rnr_retries_ = 0;
  longest_acknowledged_.reset();
  peer_expects_other_psn_ = false;
  path_.StartRequests(first_psn);
}

void Requester::Stop(absl::FunctionRef<void(const verbs::SendRequest&)> flush) {
  if (std::exchange(unflushed_, false)) (void)qp_.domain().memory.Flush();
  for (const verbs::SendRequest& request : std::exchange(finished_, {})) flush(request);
  for (const Wqe& wqe : wqes_) flush(wqe.request);
  wqes_.clear();
  cursor_ = 0;
  unacked_ = unsent_ = unassigned_ = next_;
  read_ends_.clear();
  rnr_until_ = rnr_since_ = kNever;
  retransmitting_ = false;
}

// Generating request packets (IBTA 9.7.3).

[[gnu::flatten]] uint32_t Requester::Transmit(Time now, uint32_t budget) {
  now_ = now;
  if (!awaits_ack()) ack_timer_start_ = now;
  if (unacked_ == unsent_) waiting_since_ = now;
  // A probe or a retransmission on the leg may have failed.
  if (!idle() && wqes_.front().request.status != IBV_WC_SUCCESS) CompleteFinished();
  uint32_t sent = 0;
  if (rnr_until_ == kNever && NextWqe() != nullptr) {
    PacketWriter writer = qp_.OpenFlow();
    for (Wqe* wqe = nullptr; sent < budget && (wqe = NextWqe()) != nullptr;) {
      // Each part of a message needs a read of memory, so one that would be cut waits a turn.
      if (sent != 0 && !wqe->request.awaits_response() && wqe->end - next_ > budget - sent) {
        qp_.owner().Wake();
        break;
      }
      const uint32_t count = Issue(writer, *wqe, budget - sent);
      // Only a WQE that is local or has failed can finish without a response.
      if (count == 0 || wqe->request.is_local() || wqe->request.status != IBV_WC_SUCCESS) {
        CompleteFinished();
      }
      if (count == 0) break;
      sent += count;
    }
  }
  VERBSD_ASSERT(unacked_ <= next_ && next_ <= unsent_ && unsent_ <= unassigned_);
  return sent;
}

const verbs::SendRequest* Requester::NextRequest() {
  const Wqe* wqe = NextWqe();
  return wqe != nullptr ? &wqe->request : nullptr;
}

Requester::Wqe* Requester::NextWqe() {
  if (cursor_ == wqes_.size()) {
    if (!FetchWqe()) return nullptr;
    if (cursor_ == 0) FetchWqe();  // This shows whether the first is alone.
  }
  return &wqes_[cursor_];
}

bool Requester::FetchWqe() {
  verbs::SendRequest request;
  if (wqes_.size() == kMaxWqes || !qp_.FetchSend(request)) return false;
  const bool segmented =
      request.is_send() || request.is_write() || request.operation == Operation::kRead;
  const uint32_t packets = segmented ? qp_.PacketsFor(request.length) : !request.is_local();
  PushBack(wqes_, {request, unassigned_, unassigned_ + packets});
  unassigned_ += packets;
  return true;
}

// Sends as much of a WQE as the fence (IBTA C9-31), the initiator depth (IBTA 12.7.30) and the
// path allow. Returns the budget that it used, which is 0 if the WQE must wait.
uint32_t Requester::Issue(PacketWriter& writer, Wqe& wqe, uint32_t budget) {
  verbs::SendRequest& request = wqe.request;
  if (request.status != IBV_WC_SUCCESS || in_flight() >= kMaxInFlight) return 0;
  const size_t reads = ReadsBefore(next_);
  if ((request.flags & IBV_SEND_FENCE) && next_ == wqe.first && reads > 0) return 0;

  if (request.is_local()) {
    if (!std::exchange(wqe.executed, true)) qp_.ExecuteLocal(request);
    if (request.status == IBV_WC_SUCCESS) ++cursor_;
    return 1;
  }
  VERBSD_ASSERT(wqe.first <= next_ && next_ < wqe.end);
  const unsigned read_limit = std::max<unsigned>(qp_.attributes().max_rd_atomic, 1);
  if (request.awaits_response() && reads >= read_limit) return 0;
  const Allowance allowance = path_.AllowRequests(DemandOf(wqe), budget);
  if (allowance.packets == 0) return 0;

  // A request keeps the end that it was first given.
  if (request.awaits_response() && reads == read_ends_.size()) {
    PushBack(read_ends_, std::min(wqe.end, next_ + path_.ReadSize(allowance)));
  }
  const wire::Psn end = next_ + Send(writer, wqe, next_, allowance);
  if (end == next_) return 0;
  const uint32_t sent = request.awaits_response() ? 1 : static_cast<uint32_t>(end - next_);
  if (next_ < unsent_) qp_.Count(PortCounter::kRetransmittedPkts, sent);
  path_.OnRequestsSent(allowance, next_, end, sent);
  next_ = end;
  unsent_ = std::max(unsent_, next_);
  if (next_ == wqe.end) ++cursor_;
  return sent;
}

// Over IPv6, a full WRITE Only with Immediate leaves no room for the leg's header.
Path::Demand Requester::DemandOf(const Wqe& wqe) const {
  const verbs::SendRequest& request = wqe.request;
  return {.packets = request.awaits_response() ? 1 : static_cast<uint32_t>(wqe.end - next_),
          .is_alone = wqes_.size() == 1 && wqe.end - wqe.first == 1,
          .fits_leg = request.operation != Operation::kWriteWithImmediate ||
                      qp_.flow().destination.is_v4() || request.length > qp_.mtu() ||
                      request.length + sizeof(wire::Beth) <= qp_.mtu()};
}

// Sends packets from `psn` on. Returns how many PSNs they or their responses consume.
uint32_t Requester::Send(PacketWriter writer, Wqe& wqe, wire::Psn psn, const Allowance& allowance) {
  if (wqe.request.awaits_response()) return SendReadOrAtomic(writer, wqe, psn, allowance);
  return SendSegments(qp_, writer, wqe.request, static_cast<uint32_t>(psn - wqe.first),
                      std::min(allowance.packets, static_cast<uint32_t>(wqe.end - psn)), psn,
                      allowance);
}

void Requester::Retransmit(const bulk::Sender::LostRange& lost, const Allowance& allowance) {
  const wire::Psn psn = wire::RestorePsn(lost.psn, unacked_);
  if (psn < unacked_ || psn >= unsent_) return;
  Wqe& wqe = WqeAt(psn);
  if (wqe.request.status == IBV_WC_SUCCESS) Send(qp_.OpenFlow(), wqe, psn, allowance);
}

uint32_t Requester::SendReadOrAtomic(PacketWriter& writer, Wqe& wqe, wire::Psn psn,
                                     const Allowance& allowance) {
  verbs::SendRequest& request = wqe.request;
  const verbs::RemoteAccess& remote = request.remote;
  wire::Packet packet = qp_.NewPacket(Opcode::kReadRequest, psn);
  packet.ack_request = allowance.leg == nullptr;
  packet.xrceth.srq = remote.srq;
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
          static_cast<uint8_t>((remote.flush_level & 3) << 4 | remote.flush_type);
      break;
    case Operation::kAtomicWrite:
      packet.opcode = Opcode::kAtomicWrite;
      payload_size = request.length;
      break;
    default: {
      // A duplicate READ must lie within the original (IBTA 9.7.5.1.4), so both have one end.
      const uint32_t offset = static_cast<uint32_t>(psn - wqe.first) * qp_.mtu();
      responses = static_cast<uint32_t>(read_ends_[ReadsBefore(psn)] - psn);
      packet.reth.virtual_address = remote.address + offset;
      packet.reth.dma_length = std::min(responses * qp_.mtu(), request.length - offset);
    }
  }

  allowance.Label(packet, payload_size);
  verbs::Gather data(qp_.domain(), request, 0, payload_size);
  if (writer.Send(packet, payload_size, [&](auto out) { return data.CopyTo(out); })) {
    return responses;
  }
  allowance.TakeBack(1);
  if (!qp_.is_stalled()) qp_.Reject(request, IBV_WC_LOC_PROT_ERR, verbs::kBadGatherList);
  return 0;
}

// Receiving responses (IBTA 9.7.6.1). Duplicate and ghost acknowledgements are dropped.

bool Requester::Expects(const wire::Packet& train) const {
  return !idle() && train.psn == wire::WirePsn(unacked_) &&
         unacked_ + train.count() < std::min(wqes_.front().end, unsent_);
}

[[gnu::flatten]] void Requester::OnResponse(Time now, const wire::Packet& packet) {
  now_ = now;
  const wire::Psn psn = wire::RestorePsn(packet.psn, unacked_);
  if (psn < unacked_ || psn >= unsent_) return OnStaleResponse(psn, packet);
  qp_.owner().Wake();
  if (packet.opcode == Opcode::kAcknowledge) return OnAcknowledge(psn, packet.aeth);
  if (AcknowledgeBefore(psn)) OnReadOrAtomicResponse(packet);
  AcknowledgeExecuted();
}

// Until its first acknowledgement, a responder can name only our first PSN or the one before it.
[[gnu::noinline]] void Requester::OnStaleResponse(wire::Psn psn, const wire::Packet& packet) {
  qp_.CountDrop(PortCounter::kDropStaleResponse);
  if (packet.opcode != Opcode::kAcknowledge || longest_acknowledged_) return;
  peer_expects_other_psn_ |= psn + 1 != unacked_ || packet.aeth.kind() != wire::Aeth::Kind::kAck;
}

void Requester::OnPeerExecuted(Time now, uint32_t before_psn) {
  now_ = now;
  const wire::Psn psn = wire::RestorePsn(before_psn, unacked_);
  if (psn <= unsent_) peer_executed_psn_ = std::max(peer_executed_psn_, psn);
  AcknowledgeExecuted();
}

void Requester::AcknowledgeExecuted() {
  while (unacked_ < peer_executed_psn_ && !idle() && !wqes_.front().request.awaits_response()) {
    AdvanceUnacked(std::min(peer_executed_psn_, wqes_.front().end));
  }
}

// Only the oldest WQE qualifies, as READs can share a buffer. Its last packet must be placed last.
bool Requester::PlaceOutOfOrder(const wire::Packet& packet) {
  if (idle()) return false;
  const Wqe& wqe = wqes_.front();
  const wire::Psn psn = wire::RestorePsn(packet.psn, unacked_);
  if (wqe.request.operation != Operation::kRead || psn <= unacked_ ||
      psn >= std::min(wqe.end - 1, unsent_) || packet.payload.size() != qp_.mtu()) {
    return false;
  }
  unflushed_ = true;
  return verbs::Scatter(qp_.domain(), wqe.request.sges, (psn - wqe.first) * qp_.mtu(),
                        {packet.payload}, {.tag = wqe.request.sequence}) == IBV_WC_SUCCESS;
}

void Requester::OnAcknowledge(wire::Psn psn, const wire::Aeth& aeth) {
  using enum wire::Aeth::Kind;
  if (aeth.kind() == kReserved) return qp_.CountDrop(PortCounter::kDropBadOpcode);
  // A NAK acknowledges the packets before the one it names.
  if (!AcknowledgeBefore(aeth.kind() == kAck ? psn + 1 : psn) || aeth.kind() == kAck) return;
  if (aeth.kind() == kRnrNak) return OnRnrNak(aeth);

  switch (aeth.nak_code()) {
    case NakCode::kSequenceError:
      qp_.Count(PortCounter::kPacketSeqErr);
      if (!retransmitting_) Retry(Path::Rewind::kNak);
      return;
    case NakCode::kInvalidRequest:
      qp_.Count(PortCounter::kReqRemoteInvalidRequest);
      return FailOldest(IBV_WC_REM_INV_REQ_ERR, ExplainInvalidRequest(qp_, wqes_.front().request));
    case NakCode::kRemoteAccessError:
      qp_.Count(PortCounter::kReqRemoteAccessErrors);
      return FailOldest(IBV_WC_REM_ACCESS_ERR, "the rkey does not allow that access to that range");
    case NakCode::kRemoteOperationalError:
      return FailOldest(IBV_WC_REM_OP_ERR, "the peer could not use the receive it had posted");
  }
  // Departure from IBTA 9.7.6.1: the WQE fails at once. A drop would hide the cause in a timeout.
  FailOldest(IBV_WC_BAD_RESP_ERR, "the peer sent a NAK with a reserved code");
}

// Waits for the time that the RNR NAK gives, and then retransmits (IBTA 9.7.5.2.8). That time is
// a minimum. So that a long wait costs other QPs nothing, a QP that retries for ever backs off to
// an eighth of the time that it has waited so far, and then asks with a single packet.
void Requester::OnRnrNak(const wire::Aeth& aeth) {
  qp_.Count(PortCounter::kRnrNakRetryErr);
  if (rnr_until_ != kNever) return;
  const uint8_t limit = qp_.attributes().rnr_retry;
  if (limit != kRetryForever && rnr_retries_++ >= limit) {
    qp_.Count(PortCounter::kReqRnrRetriesExceeded);
    return FailOldest(IBV_WC_RNR_RETRY_EXC_ERR, "the peer has no receive posted");
  }
  retries_ = 0;
  waiting_since_ = now_;
  rnr_since_ = std::min(rnr_since_, now_);
  const Duration backoff =
      limit == kRetryForever ? std::min((now_ - rnr_since_) / 8, kMaxRnrBackoff) : Duration{};
  rnr_until_ = now_ + std::max(aeth.rnr_wait(), backoff);
  RewindToUnacked(backoff == Duration{} ? Path::Rewind::kRnrNak : Path::Rewind::kRnrBackoff);
}

// Handles the response whose PSN is `unacked_`. The order of First, Middle and Last is not checked,
// because a duplicate READ request restarts it (IBTA 9.9.2.3).
void Requester::OnReadOrAtomicResponse(const wire::Packet& packet) {
  const Wqe& wqe = wqes_.front();
  const verbs::SendRequest& request = wqe.request;
  const bool atomic = packet.opcode == Opcode::kAtomicAcknowledge;
  const uint32_t offset = static_cast<uint32_t>(unacked_ - wqe.first) * qp_.mtu();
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
                                                atomic ? Pieces{AsBytes(value)} : packet.payloads(),
                                                {.tag = request.sequence});
    if (status != IBV_WC_SUCCESS) return FailOldest(status, verbs::kBadScatterList);
  }
  AdvanceUnacked(unacked_ + packet.count());
}

// The responses to several READs share a flush, whose tag says which of them has failed.
[[gnu::noinline]] void Requester::EndReceiveBatch() {
  if (!std::exchange(unflushed_, false)) return;
  const std::optional<uint32_t> failed = qp_.domain().memory.Flush().failed_tag;
  auto next = finished_.begin();
  for (; next != finished_.end() && next->sequence != failed; ++next) {
    qp_.CompleteSend(*next);
  }
  finished_.erase(finished_.begin(), next);
  if (finished_.empty()) {
    if (failed) FailOldest(IBV_WC_LOC_PROT_ERR, verbs::kBadScatterList);
    return;
  }
  verbs::SendRequest request = finished_.front();
  finished_.erase(finished_.begin());
  qp_.Reject(request, IBV_WC_LOC_PROT_ERR, verbs::kBadScatterList);
  qp_.CompleteSend(request);
}

// Applies a coalesced acknowledgement (IBTA 9.7.5.1.2). Returns false if it passes a missing READ
// or atomic response, which is an implied NAK, or if the QP has failed.
bool Requester::AcknowledgeBefore(wire::Psn psn) {
  while (!idle() && unacked_ < psn) {
    const Wqe& oldest = wqes_.front();
    if (oldest.request.awaits_response()) {
      if (!retransmitting_) {
        qp_.Count(PortCounter::kImpliedNakSeqErr);
        Retry(Path::Rewind::kNak);
      }
      return false;
    }
    AdvanceUnacked(std::min(psn, oldest.end));
  }
  return !idle();
}

void Requester::AdvanceUnacked(wire::Psn psn) {
  VERBSD_ASSERT(unacked_ <= psn && psn <= unsent_);
  path_.OnAcknowledged(now_, psn);
  while (!read_ends_.empty() && read_ends_.front() <= psn) read_ends_.pop_front();
  longest_acknowledged_ = std::max(longest_acknowledged_.value_or(0),
                                   std::min(wqes_.front().request.length, qp_.mtu()));
  unacked_ = psn;
  next_ = std::max(next_, psn);
  ack_timer_start_ = waiting_since_ = now_;
  rnr_until_ = rnr_since_ = kNever;
  retries_ = rnr_retries_ = 0;
  retransmitting_ = false;
  CompleteFinished();
}

// Completes the acknowledged, executed or failed WQEs at the head of the queue.
void Requester::CompleteFinished() {
  VERBSD_ASSERT(cursor_ <= wqes_.size() && wqes_.size() <= kMaxWqes);
  while (!idle()) {
    const Wqe& oldest = wqes_.front();
    const bool done = oldest.request.is_local() ? oldest.executed : oldest.end <= unacked_;
    if (!done && oldest.request.status == IBV_WC_SUCCESS) return;
    // An error completion must not overtake those that wait for the flush, which may itself fail.
    if (unflushed_ && oldest.request.status != IBV_WC_SUCCESS) {
      EndReceiveBatch();
      continue;
    }
    const verbs::SendRequest request = oldest.request;
    wqes_.pop_front();
    if (cursor_ > 0) --cursor_;
    unflushed_ ? finished_.push_back(request) : qp_.CompleteSend(request);
  }
}

// Timeouts and retries (IBTA 9.7.6.1.3).

// Departure from IBTA 9.7.6.1.3: to recover sooner, two packets are retransmitted before the Local
// ACK Timeout. The peer may only be descheduled, so this neither rewinds nor counts as a retry. The
// oldest packet elicits a response whatever was lost, and the newest a NAK if more is missing.
void Requester::Probe() {
  qp_.Count(PortCounter::kRoceAdpRetrans);
  qp_.owner().Wake();  // A WQE that fails here is completed by the next turn.
  const auto retransmit = [this](Wqe& wqe, wire::Psn psn) {
    if (wqe.request.status != IBV_WC_SUCCESS || Send(qp_.OpenFlow(), wqe, psn, {1}) == 0) return;
    qp_.Count(PortCounter::kRetransmittedPkts);
  };
  retransmit(WqeAt(unacked_), unacked_);
  Wqe& newest = WqeAt(next_ - 1);
  if (in_flight() > 1 && !newest.request.awaits_response()) retransmit(newest, next_ - 1);
}

// Timeouts, PSN sequence error NAKs and implied NAKs share one retry counter (IBTA 9.9.2.1.1).
[[gnu::noinline]] void Requester::Retry(Path::Rewind cause) {
  if (retries_++ < qp_.attributes().retry_cnt) return RewindToUnacked(cause);
  qp_.Count(PortCounter::kReqTransportRetriesExceeded);
  FailOldest(IBV_WC_RETRY_EXC_ERR, {"the peer does not answer", Cause::kUnanswered});
}

void Requester::RewindToUnacked(Path::Rewind cause) {
  path_.OnRewind(cause);
  next_ = unacked_;
  cursor_ = 0;
  retransmitting_ = true;
  ack_timer_start_ = now_;
}

[[gnu::noinline]] void Requester::FailOldest(ibv_wc_status status,
                                             const verbs::Explanation& explanation) {
  EndReceiveBatch();
  if (idle()) return;
  qp_.Reject(wqes_.front().request, status, explanation);
  CompleteFinished();
}

Requester::Wqe& Requester::WqeAt(wire::Psn psn) {
  VERBSD_ASSERT(unacked_ <= psn && psn < unsent_);
  return *std::ranges::upper_bound(wqes_, psn, {}, &Wqe::end);
}

// Returns how many unanswered READ and atomic requests end at or before the PSN.
size_t Requester::ReadsBefore(wire::Psn psn) const {
  if (read_ends_.empty() || read_ends_.back() <= psn) return read_ends_.size();
  return std::ranges::upper_bound(read_ends_, psn) - read_ends_.begin();
}

// The timer also runs while a retry waits behind unanswered packets, which may stay so for ever.
bool Requester::awaits_ack() const {
  return in_flight() > 0 || (retransmitting_ && path_.has_unanswered_packets());
}

Time Requester::deadline() const {
  const uint8_t timeout = qp_.attributes().timeout;
  if (rnr_until_ != kNever || !awaits_ack() || timeout == 0) return rnr_until_;
  return ack_timer_start_ + IbTimeout(std::max(timeout, kMinTimeout));
}

void Requester::OnTimer(Time now) {
  if (now < deadline()) return;
  now_ = ack_timer_start_ = now;
  qp_.owner().Wake();
  if (std::exchange(rnr_until_, kNever) != kNever) return;
  qp_.Count(PortCounter::kLocalAckTimeoutErr);
  if (retries_ == 1) qp_.owner().OnRetrying();
  Retry(Path::Rewind::kTimeout);
}

std::optional<Evidence> Requester::DescribeWait(Time now) const {
  constexpr Duration kLongestRnrWait = std::chrono::seconds(1);
  if (unacked_ == unsent_) return std::nullopt;
  const auto datagram_size = [&](uint32_t payload) {
    return static_cast<uint32_t>(
        qp_.flow().header_size() +
        wire::PacketSize(qp_.NewPacket(Opcode::kSendOnly, unacked_), std::min(payload, qp_.mtu())));
  };
  Evidence evidence{
      .by_elimination = Cause::kPeerQp,
      .since = waiting_since_,
      .waiting_size = datagram_size(wqes_.front().request.length),
      .longest_passed = longest_acknowledged_ ? datagram_size(*longest_acknowledged_) : 0};
  if (rnr_since_ != kNever && retries_ == 0 && now - waiting_since_ < kLongestRnrWait) {
    evidence.evident = Cause::kPeerHasNoReceives;
  } else if (peer_expects_other_psn_ && !longest_acknowledged_) {
    evidence.evident = Cause::kWrongPsn;
  }
  return evidence;
}

}  // namespace verbsd::roce
