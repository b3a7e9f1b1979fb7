#include "protocol/iwarp/connection.h"

#include <algorithm>

namespace verbsd::iwarp {
namespace {

using namespace std::chrono_literals;
using wire::RdmapOpcode;
using wire::TermError;

// Departure from RFC 5044, 7.1.2: without an RTR message, the MPA responder waits only this long
// for the initiator's first FPDU before it sends, and a Terminate never waits. Linux's siw does not
// wait, so programs written for it whose server sends first would otherwise hang.
constexpr Duration kFirstFpduTimeout = 500ms;

// Posting a receive WR rings no doorbell, so a Send that waits for one polls at these intervals.
constexpr Duration kFirstRetry = 20us;
constexpr Duration kLongestRetry = 2ms;

}  // namespace

Connection::Connection(verbs::QueuePair& qp, std::unique_ptr<ByteStream> stream, Scratch& scratch,
                       const NegotiatedParams& negotiated)
    : qp_(qp),
      stream_(std::move(stream)),
      options_(negotiated.options),
      initiator_(negotiated.initiator),
      rtr_(negotiated.rtr),
      negotiation_error_(negotiated.error),
      reader_(*stream_, scratch, negotiated.receiving),
      writer_(*stream_, scratch, qp.counters(), negotiated.sending, negotiated.reply),
      sequence_(options_.extensions),
      requester_(qp, writer_, negotiated.ord),
      responder_(qp, writer_, negotiated.ird),
      guard_(negotiated) {
  if (negotiated.aligns_fpdus) writer_.AlignWithSegments();
}

void Connection::Start(Time now) {
  if (negotiation_error_) return Terminate(*negotiation_error_);
  if (initiator_) {
    if (rtr_) requester_.SendRtr(*rtr_);
    guard_.Open(now, writer_);
  } else {
    first_fpdu_deadline_ = now + (rtr_ ? options_.timeout : kFirstFpduTimeout);
  }
  writer_.Flush();
}

size_t Connection::Run(Time now, size_t max_bytes) {
  if (qp_.faults() != nullptr || faults_) AdvanceFaults(now);
  if (phase_ != Phase::kOpen) return 0;
  size_t moved = Receive(now, max_bytes);
  if (qp_.is_stalled()) return moved;
  if (phase_ == Phase::kOpen) moved += Send(max_bytes);
  return moved;
}

void Connection::OnDeadline(Time now) {
  if (now >= run_again_at_) run_again_at_ = kNever;
  if (faults_) AdvanceFaults(now);
  if (phase_ != Phase::kOpen) return;
  guard_.OnDeadline(now, writer_, !responder_.in_message());
  if (now >= first_fpdu_deadline_) {
    first_fpdu_deadline_ = kNever;
    // Departure from RFC 6581, 9.3: no Terminate precedes this reset, as no FPDU has arrived.
    if (rtr_) FailConnection("the peer never said that it was ready to receive", true);
  } else if (guard_.is_opening() && guard_.has_waited(now, options_.timeout)) {
    FailConnection("the peer never answered a first READ of no bytes", true);
  } else if (now >= close_deadline_) {
    FailConnection({"the peer did not close the connection in time", Cause::kPeerNotReading}, true);
  }
  qp_.owner().Wake();
}

size_t Connection::Receive(Time now, size_t max_bytes) {
  const bool resuming = no_receive_since_ || stalled_in_receive_ || was_held_back_;
  const size_t count = reader_.BeginTurn(max_bytes);
  if (faults_ && count != 0) faults_->read_at = now;
  for (wire::Fpdu fpdu = Peek(); TakeFpdu(now, fpdu); fpdu = Peek()) {
    reader_.Pop(fpdu);
    qp_.Count(PortCounter::kRcvdPkts);
    qp_.Count(PortCounter::kRcvdBytes, fpdu.size);
  }
  reader_.EndTurn();
  const bool unmapped = qp_.domain().memory.Flush().failed();
  stalled_in_receive_ = qp_.is_stalled();
  was_held_back_ = faults_ && faults_->incoming.is_blocked();
  if (phase_ != Phase::kOpen) return count;

  if (unmapped) {
    Terminate(kUnmapped);
  } else if (no_receive_since_ || stalled_in_receive_ || was_held_back_) {
    return count;
  } else if (stream_->condition() != ByteStream::Condition::kOpen) {
    OnStreamEnd();
  } else if (count != 0 || resuming) {
    // Readiness is edge-triggered, so the QP must run again until a read returns nothing.
    qp_.owner().Wake();
  }
  return count;
}

// Validates each layer in turn: MPA (RFC 5044 8), DDP (RFC 5041 7.1) and RDMAP (RFC 5040 7.2).
bool Connection::TakeFpdu(Time now, const wire::Fpdu& fpdu) {
  const auto terminate = [&](const Fault& fault) {
    Terminate(fault, fpdu.ulpdu);
    return false;
  };
  if (qp_.is_stalled()) return false;
  switch (fpdu.status) {
    case wire::Fpdu::Status::kIncomplete:
      return false;
    case wire::Fpdu::Status::kBadCrc:
      return terminate({TermError::kMpaCrc, "something changed the stream on its way"});
    case wire::Fpdu::Status::kBadMarker:
      return terminate({TermError::kMpaMarker, "the peer's framing is broken"});
    case wire::Fpdu::Status::kGood:
      break;
  }
  const std::optional<wire::Segment> segment = wire::ParseSegment(fpdu.ulpdu);
  if (!segment) {
    return terminate({TermError::kRdmapUnspecified, "a segment is shorter than its header"});
  }
  // Departure from RFC 5040, 7.2: a Terminate is not validated, so it never provokes another.
  if (!segment->tagged && segment->opcode == RdmapOpcode::kTerminate) {
    OnTerminate(wire::ParseTerminate(segment->payload));
    return false;
  }
  if (const auto fault = sequence_.CheckDdp(*segment)) return terminate(*fault);
  if (const auto fault = sequence_.CheckRdmap(*segment)) return terminate(*fault);

  first_fpdu_deadline_ = kNever;
  if (!guard_.Take(*segment) && !IsRtrSend(*segment)) {
    if (!segment->tagged && segment->queue == wire::kSendQueue && !qp_.ClaimReceive()) {
      AwaitReceive(now, fpdu.ulpdu);
      return false;
    }
    no_receive_since_.reset();
    if (const auto fault = Deliver(*segment)) {
      // An atomic that has stalled was not executed, so it stays in the stream.
      const bool retry = qp_.is_stalled() && segment->opcode == RdmapOpcode::kAtomicRequest;
      return !retry && terminate(*fault);
    }
  }
  fpdu_received_ = true;
  sequence_.Advance(*segment);
  return true;
}

// A Send that is the RTR message (RFC 6581 9.2) must not consume a receive WR. A zero-length Write
// or Read needs no special case, because the application never sees it.
bool Connection::IsRtrSend(const wire::Segment& segment) const {
  return !fpdu_received_ && !initiator_ && rtr_ && segment.opcode == RdmapOpcode::kSend &&
         segment.last && segment.payload.empty();
}

// RFC 5041 7.1 lets DDP either report a missing buffer or recover by means of the transport. This
// does both: TCP flow control holds the peer back for up to `receive_wait`, and then the QP fails.
void Connection::AwaitReceive(Time now, Bytes ulpdu) {
  if (!no_receive_since_) {
    qp_.Count(PortCounter::kOutOfBuffer);
    no_receive_since_ = now;
  }
  const Duration waited = now - *no_receive_since_;
  // An application that has disconnected will post no more receive WRs.
  if (waited >= options_.receive_wait || qp_.state() == IBV_QPS_SQD) {
    return Terminate({TermError::kUntaggedNoBuffer, "a message came and no receive was posted"},
                     ulpdu);
  }
  run_again_at_ = now + std::clamp(waited / 2, kFirstRetry, kLongestRetry);
}

Failure<Fault> Connection::Deliver(const wire::Segment& segment) {
  switch (segment.opcode) {
    case RdmapOpcode::kWrite:
      return responder_.OnWrite(segment);
    case RdmapOpcode::kReadRequest:
    case RdmapOpcode::kAtomicRequest:
      return responder_.OnRequest(segment);
    case RdmapOpcode::kReadResponse:
    case RdmapOpcode::kAtomicResponse:
      return requester_.OnResponse(segment);
    case RdmapOpcode::kImmediate:
    case RdmapOpcode::kImmediateSolicited:
      return responder_.OnImmediate(segment);
    default:
      return responder_.OnSend(segment);
  }
}

// The requester and the responder alternate by whole messages, because a peer may be able to track
// only one tagged message at a time.
size_t Connection::Send(size_t max_bytes) {
  const uint64_t start = writer_.added();
  writer_.BeginTurn(max_bytes);
  const bool may_send = first_fpdu_deadline_ == kNever && !shut_down_;
  for (int idle = 0; may_send && idle < 2 && writer_.has_room() && !qp_.is_stalled();) {
    const Progress progress = responding_           ? responder_.Transmit()
                              : guard_.is_opening() ? Progress::kNone
                                                    : requester_.Transmit();
    if (progress == Progress::kFault) {
      Terminate(responder_.fault(), responder_.CurrentReadRequest());
      return 0;
    }
    idle = progress == Progress::kNone ? idle + 1 : 0;
    if (progress != Progress::kPart) responding_ = !responding_;
  }
  const bool cut_short = !writer_.has_room();
  const bool was_full = requester_.is_full();
  writer_.Flush();
  if (cut_short && !writer_.has_backlog()) qp_.owner().Wake();
  requester_.Complete();
  if (requester_.oldest_has_failed()) {
    // A Terminate is sent in place of a request that failed locally (RFC 5040 7.1).
    SendTerminate(TermError::kRdmapCatastrophic, {});
    qp_.Fail();
  }
  // The application rings the doorbell only after the QP has found the send queue empty.
  if (was_full && !requester_.is_full()) qp_.owner().Wake();
  return writer_.added() - start;
}

}  // namespace verbsd::iwarp
