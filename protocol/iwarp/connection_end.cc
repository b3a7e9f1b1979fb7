#include <cerrno>

#include <absl/strings/str_cat.h>

#include "protocol/iwarp/connection.h"

// Stream teardown (RFC 5040 6.2): graceful, by a Terminate, or by the loss of the TCP connection.
namespace verbsd::iwarp {
namespace {

using wire::TermType;

// How a Terminate error appears in verbs, and how each end counts it.
struct VerbsError {
  ibv_wc_status status;
  ibv_event_type event;
  std::optional<PortCounter> at_requester;
  std::optional<PortCounter> at_responder;
};

VerbsError ToVerbsError(wire::TermError error) {
  switch (wire::TypeOf(error)) {
    case TermType::kRemoteProtection:
    case TermType::kTaggedBuffer:
      return {IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR, PortCounter::kReqRemoteAccessErrors,
              PortCounter::kRespRemoteAccessErrors};
    case TermType::kRemoteOperation:
    case TermType::kUntaggedBuffer:
      return {IBV_WC_REM_INV_REQ_ERR, IBV_EVENT_QP_REQ_ERR, PortCounter::kReqRemoteInvalidRequest,
              PortCounter::kRespInvalidRequest};
    default:
      return {IBV_WC_REM_OP_ERR, IBV_EVENT_QP_FATAL};
  }
}

std::string Describe(wire::TermError error) {
  const auto number = static_cast<unsigned>(error);
  return absl::StrCat("TERMINATE ", number >> 12, "/", number >> 8 & 0xf, "/0x",
                      absl::Hex(number & 0xff, absl::kZeroPad2), " (",
                      wire::InfoOf(error).description, ")");
}

}  // namespace

Connection::~Connection() { Stop(); }

void Connection::Terminate(const Fault& fault, Bytes ulpdu) {
  const VerbsError verbs_error = ToVerbsError(fault.error);
  const bool has_receive = fault.receive_status != IBV_WC_WR_FLUSH_ERR;
  if (verbs_error.at_responder) qp_.Count(*verbs_error.at_responder);
  qp_.owner().OnFailure(has_receive ? fault.receive_status : verbs_error.status,
                        absl::StrCat(shut_down_ ? "closed too soon to send " : "sent ",
                                     Describe(fault.error), ": ", fault.why)
                            .c_str());
  SendTerminate(fault.error, ulpdu);
  qp_.Fail(fault.receive_status);
  if (!has_receive) qp_.owner().OnEvent(verbs_error.event);
}

// Data that preceded the error is placed before the application learns of it. The Terminate is the
// last message on the stream (RFC 5040 5.4).
void Connection::SendTerminate(wire::TermError error, Bytes ulpdu) {
  const bool placed = !qp_.domain().memory.Flush().failed();
  phase_ = Phase::kTerminate;
  if (!shut_down_) {
    constexpr auto kOpcode = wire::RdmapOpcode::kTerminate;
    writer_.Add({.opcode = kOpcode, .msn = writer_.NextMsn(kOpcode)},
                wire::EmitTerminate(error, ulpdu));
    writer_.Flush();
    qp_.Count(wire::InfoOf(error).sent.value());
  }
  if (placed) requester_.Complete();
}

// A Send or Write has usually completed by now (RFC 5040 7), so only an event can report its error.
void Connection::OnTerminate(const wire::Terminate& terminate) {
  const VerbsError verbs_error = ToVerbsError(terminate.error);
  qp_.Count(wire::InfoOf(terminate.error).received);
  if (verbs_error.at_requester) qp_.Count(*verbs_error.at_requester);
  qp_.owner().OnFailure(verbs_error.status,
                        absl::StrCat("the peer sent ", Describe(terminate.error)).c_str());
  if (!qp_.domain().memory.Flush().failed()) requester_.Complete();
  const bool wr_failed =
      terminate.segment && requester_.FailMatchingRequest(*terminate.segment, verbs_error.status);
  phase_ = Phase::kStopped;
  qp_.Fail();
  if (!wr_failed) qp_.owner().OnEvent(verbs_error.event);
}

// Departure from RFC 5041, 6.2.1: sending stops when the peer half-closes, because verbs has no QP
// state for a connection that can only send.
void Connection::OnStreamEnd() {
  requester_.Complete();
  const bool ended = stream_->condition() == ByteStream::Condition::kEnded;
  const bool in_message =
      !reader_.is_between_fpdus() || sequence_.in_message() || responder_.in_write();
  if (shut_down_ || (ended && !in_message)) return qp_.Fail();
  if (ended) {
    return FailConnection("the peer closed the connection in the middle of a message", false);
  }
  const bool reset = stream_->error() == ECONNRESET || stream_->error() == EPIPE;
  FailConnection(
      reset ? "the peer reset the connection" : "the peer does not answer: is its host still up?",
      !reset);
}

void Connection::FailConnection(const char* why, bool timed_out) {
  const ibv_wc_status status = timed_out ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR;
  qp_.Count(PortCounter::kConnectionsLost);
  qp_.owner().OnFailure(status, why);
  const bool wr_failed = timed_out && requester_.FailOldestRequest(status);
  stream_->Abort();
  qp_.Fail();
  if (!wr_failed) qp_.owner().OnEvent(IBV_EVENT_QP_FATAL);
}

// Graceful teardown sends all outstanding data and then half-closes (RFC 5041 6.2.1).
void Connection::CloseWhenDrained(Time now) {
  close_deadline_ = std::min(close_deadline_, now + options_.timeout);
  if (requester_.is_idle() && !qp_.has_partial_transfer() && !responder_.owes_responses() &&
      writer_.is_flushed()) {
    Shutdown();
  }
}

void Connection::Shutdown() {
  if (!std::exchange(shut_down_, true)) stream_->Shutdown();
}

// A reset would discard buffered data whose WRs have already completed. The connection is therefore
// reset only if a message would be truncated anyway.
void Connection::Stop() {
  first_fpdu_deadline_ = receive_retry_at_ = kNever;
  if (phase_ != Phase::kOpen) return;
  phase_ = Phase::kStopped;
  if (requester_.in_message() || responder_.in_message() || !writer_.is_flushed()) stream_->Abort();
}

// Closes gracefully so that the Terminate arrives (RFC 5040 6.2.1). Closing with unread data would
// send a reset, so this reads and discards to the end of the stream.
bool Connection::DrainAfterTerminate(Time now) {
  if (phase_ == Phase::kStopped) return false;
  close_deadline_ = std::min(close_deadline_, now + options_.timeout);
  writer_.Flush();
  if (!writer_.has_backlog()) Shutdown();
  if (stream_->Read(scratch_.incoming.bytes()) != 0) qp_.owner().Wake();
  const ByteStream::Condition condition = stream_->condition();
  return condition == ByteStream::Condition::kOpen ||
         (condition == ByteStream::Condition::kEnded && !shut_down_);
}

}  // namespace verbsd::iwarp
