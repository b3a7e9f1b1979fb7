#include "protocol/iwarp/connection.h"

#include <algorithm>

namespace verbsd::iwarp {
namespace {

using namespace std::chrono_literals;
using wire::RdmapOpcode;
using wire::TermError;

// RFC 5044 7.1.2 has the responder wait for the initiator's first FPDU, so that the initiator has
// time to take the stream over. Linux's siw does not wait, and programs written on it, whose server
// speaks first, would hang for ever. So without an RTR to wait for, the wait is this long.
constexpr Duration kHoldWithoutRtr = 500ms;

// Posting a receive rings no doorbell, so a Send that waits for one looks again and again.
constexpr Duration kFirstRetry = 20us;
constexpr Duration kLongestRetry = 2ms;

}  // namespace

Connection::Connection(verbs::QueuePair& qp, std::unique_ptr<ByteStream> stream, Scratch& scratch,
                       const Agreement& agreement)
    : qp_(qp),
      stream_(std::move(stream)),
      scratch_(scratch),
      options_(agreement.options),
      initiator_(agreement.initiator),
      rtr_(agreement.rtr),
      objection_(agreement.objection),
      reader_(*stream_, scratch, agreement.receiving),
      writer_(*stream_, scratch, qp.counters(), agreement.sending, agreement.reply),
      sequence_(options_.extensions),
      requester_(qp, writer_, agreement.ord),
      responder_(qp, writer_, agreement.ird) {}

void Connection::Start(Time now) {
  if (objection_) return Terminate({*objection_, "the peer's MPA reply asks for what we lack"});
  if (!initiator_) {
    hold_until_ = now + (rtr_ ? options_.timeout : kHoldWithoutRtr);
  } else if (rtr_) {
    requester_.SendRtr(*rtr_);
  }
  writer_.Flush();
}

size_t Connection::Run(Time now, size_t most) {
  size_t moved = Receive(now, most);
  if (phase_ == Phase::kOpen) moved += Send(most);
  if (phase_ == Phase::kOpen && qp_.state() == IBV_QPS_SQD) CloseWhenDrained(now);
  return moved;
}

void Connection::OnDeadline(Time now) {
  if (now >= retry_at_) retry_at_ = kNever;
  if (now >= hold_until_) {
    hold_until_ = kNever;
    if (rtr_) Lose("the peer never said that it was ready to receive", true);
  }
  if (now >= give_up_at_) {
    if (phase_ == Phase::kOpen) Lose("the peer did not close the connection in time", true);
    stream_->Abort();
    give_up_at_ = kNever;
  }
  qp_.owner().Wake();
}

// Receiving.

size_t Connection::Receive(Time now, size_t most) {
  const bool resuming = waiting_since_.has_value();
  const size_t count = reader_.BeginTurn(most);
  for (wire::Fpdu fpdu = reader_.Peek(); TakeFpdu(now, fpdu); fpdu = reader_.Peek()) {
    reader_.Pop(fpdu);
    qp_.Count(PortCounter::kRcvdPkts);
    qp_.Count(PortCounter::kRcvdBytes, fpdu.size);
  }
  reader_.EndTurn();
  const bool unmapped = qp_.domain().memory.Flush().failed();
  if (phase_ != Phase::kOpen) return count;

  if (unmapped) {
    Terminate(kUnmapped);
  } else if (waiting_since_) {
    return count;
  } else if (stream_->condition() != ByteStream::Condition::kOpen) {
    OnStreamEnd();
  } else if (count != 0 || resuming) {
    // Only a read that gives nothing shows that the stream has no more to say.
    qp_.owner().Wake();
  }
  return count;
}

bool Connection::TakeFpdu(Time now, const wire::Fpdu& fpdu) {
  const auto terminate = [&](const Fault& fault) { return Terminate(fault, fpdu.ulpdu), false; };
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
  if (!segment)
    return terminate({TermError::kRdmapUnspecified, "a segment is shorter than its header"});
  // A Terminate is never answered with another, whatever is wrong with it.
  if (!segment->tagged && segment->opcode == RdmapOpcode::kTerminate) {
    return OnTerminate(wire::ParseTerminate(segment->payload)), false;
  }
  if (const auto fault = sequence_.Check(*segment)) return terminate(*fault);

  hold_until_ = kNever;
  if (!IsRtrSend(*segment)) {
    if (!segment->tagged && segment->queue == wire::kSendQueue && !qp_.ClaimReceive()) {
      return AwaitReceive(now, fpdu.ulpdu), false;
    }
    waiting_since_.reset();
    if (const auto fault = Deliver(*segment)) return terminate(*fault);
  }
  heard_ = true;
  sequence_.Advance(*segment);
  return true;
}

// The other forms of RTR need no special care: an empty Write or Read shows nowhere.
bool Connection::IsRtrSend(const wire::Segment& segment) const {
  return !heard_ && !initiator_ && rtr_ == RdmapOpcode::kSend && segment.opcode == rtr_ &&
         segment.last && segment.payload.empty();
}

void Connection::AwaitReceive(Time now, Bytes ulpdu) {
  if (!waiting_since_) {
    qp_.Count(PortCounter::kOutOfBuffer);
    waiting_since_ = now;
  }
  const Duration waited = now - *waiting_since_;
  // An application that has disconnected posts no more.
  if (waited >= options_.receive_wait || qp_.state() == IBV_QPS_SQD) {
    return Terminate({TermError::kUntaggedNoBuffer, "a message came and no receive was posted"},
                     ulpdu);
  }
  retry_at_ = now + std::clamp(waited / 2, kFirstRetry, kLongestRetry);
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

// Sending. Requests and responses take turns by whole messages: a peer may keep the state of only
// one tagged message.
size_t Connection::Send(size_t most) {
  const uint64_t start = writer_.added();
  writer_.BeginTurn(most);
  const bool may_send = hold_until_ == kNever && !shut_down_;
  for (int idle = 0; may_send && idle < 2 && writer_.has_room();) {
    const Progress progress = responding_ ? responder_.Transmit() : requester_.Transmit();
    if (progress == Progress::kFault) return Terminate(responder_.fault(), responder_.Culprit()), 0;
    idle = progress == Progress::kNone ? idle + 1 : 0;
    if (progress != Progress::kPart) responding_ = !responding_;
  }
  const bool cut_short = !writer_.has_room();
  const bool was_full = requester_.is_full();
  writer_.Flush();
  if (cut_short && !writer_.has_backlog()) qp_.owner().Wake();
  requester_.Complete();
  if (requester_.oldest_has_failed()) {
    SendTerminate(TermError::kRdmapCatastrophic, {});
    qp_.Fail();
  }
  // The application rings no doorbell until we have found its queue empty.
  if (was_full && !requester_.is_full()) qp_.owner().Wake();
  return writer_.added() - start;
}

}  // namespace verbsd::iwarp
