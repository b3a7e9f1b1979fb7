#include <cerrno>

#include <absl/strings/str_cat.h>

#include "protocol/iwarp/connection.h"

// Stream teardown (RFC 5040 6.2): graceful, by a Terminate, or by the loss of the TCP connection.
namespace verbsd::iwarp {
namespace {

using wire::TermType;

// rdma_disconnect is to flush the QP, whatever the peer does. So a closing QP waits only this long
// for the stream to move: for the messages in progress to leave, and then for the peer's close.
constexpr Duration kSilenceWhileDraining = std::chrono::seconds(1);
constexpr Duration kSilenceOnceDrained = std::chrono::milliseconds(100);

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

std::optional<Cause> CauseOf(wire::TermError error, Cause lack_of_receives) {
  if (error == wire::TermError::kUntaggedNoBuffer) return lack_of_receives;
  if (error == wire::TermError::kMpaCrc) return Cause::kCorruption;
  return std::nullopt;
}

std::string Describe(wire::TermError error) {
  const auto number = static_cast<unsigned>(error);
  return absl::StrCat("TERMINATE ", number >> 12, "/", number >> 8 & 0xf, "/0x",
                      absl::Hex(number & 0xff, absl::kZeroPad2), " (",
                      wire::InfoOf(error).description, ")");
}

}  // namespace

void Connection::Terminate(const Fault& fault, Bytes ulpdu) {
  const VerbsError verbs_error = ToVerbsError(fault.error);
  const bool has_receive = fault.receive_status != IBV_WC_WR_FLUSH_ERR;
  if (verbs_error.at_responder) qp_.Count(*verbs_error.at_responder);
  const std::string why = absl::StrCat(shut_down_ ? "closed too soon to send " : "sent ",
                                       Describe(fault.error), ": ", fault.why);
  verbs::Explanation explanation(why.c_str(), CauseOf(fault.error, Cause::kNoReceives));
  explanation.is_after_close = shut_down_;
  qp_.owner().OnFailure(has_receive ? fault.receive_status : verbs_error.status, explanation);
  SendTerminate(fault.error, ulpdu);
  qp_.Fail(fault.receive_status);
  if (!has_receive) qp_.owner().OnEvent(verbs_error.event);
}

// Data that preceded the error is placed before the application learns of it. The Terminate is the
// last message on the stream (RFC 5040 5.4).
void Connection::SendTerminate(wire::TermError error, Bytes ulpdu) {
  const bool placed = !qp_.domain().memory.Flush().failed();
  phase_ = Phase::kEnding;
  if (!shut_down_) {
    terminate_ = wire::EmitTerminate(error, ulpdu);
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
  const std::string why = absl::StrCat("the peer sent ", Describe(terminate.error));
  qp_.owner().OnFailure(verbs_error.status,
                        {why.c_str(), CauseOf(terminate.error, Cause::kPeerHasNoReceives)});
  if (!qp_.domain().memory.Flush().failed()) requester_.Complete();
  const bool wr_failed =
      terminate.segment && requester_.FailMatchingRequest(*terminate.segment, verbs_error.status);
  phase_ = Phase::kEnded;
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
  // A peer that has closed at the same time answers a probe with a reset.
  if (shut_down_ || guard_.has_probed_to_close() || (ended && !in_message)) return qp_.Fail();
  if (ended) {
    return FailConnection("the peer closed the connection in the middle of a message", false);
  }
  if (stream_->error() == ECONNRESET || stream_->error() == EPIPE) {
    return FailConnection("the peer reset the connection", false);
  }
  FailConnection({"the peer does not answer", Cause::kUnanswered}, true);
}

void Connection::FailConnection(const verbs::Explanation& explanation, bool timed_out) {
  const ibv_wc_status status = timed_out ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR;
  qp_.Count(PortCounter::kConnectionsLost);
  qp_.owner().OnFailure(status, explanation);
  const bool wr_failed = timed_out && requester_.FailOldestRequest(status);
  stream_->Abort();
  phase_ = Phase::kEnded;
  qp_.Fail();
  if (!wr_failed) qp_.owner().OnEvent(IBV_EVENT_QP_FATAL);
}

bool Connection::is_drained() const {
  return qp_.state() == IBV_QPS_SQD && requester_.is_idle() && !qp_.has_partial_transfer() &&
         !responder_.owes_responses() && writer_.is_flushed();
}

// Graceful teardown sends all outstanding data and then half-closes (RFC 5041 6.2.1). If the peer
// falls silent, the QP leaves the rest to the Closer.
void Connection::Close(Time now) {
  if (phase_ != Phase::kOpen || qp_.is_stalled()) return;
  close_deadline_ = std::min(close_deadline_, now + options_.timeout);
  if (is_drained()) guard_.Close(now, writer_);
  if (is_drained() && !guard_.is_waiting() && !std::exchange(shut_down_, true)) stream_->Shutdown();

  const uint64_t moved = reader_.position() + writer_.written();
  if (std::exchange(moved_, moved) != moved) moved_at_ = now;
  const Time limit = moved_at_ + (is_drained() ? kSilenceOnceDrained : kSilenceWhileDraining);
  run_again_at_ = std::min(run_again_at_, limit);
  if (now < limit) return;
  phase_ = Phase::kEnding;
  qp_.Fail();
}

// A reset would discard buffered data whose WRs have already completed. The connection is therefore
// reset only if a message would be truncated anyway.
void Connection::Stop() {
  if (requester_.awaits_responses()) guard_.ForgoProbe();
  if (phase_ != Phase::kOpen) return;
  if (faults_) {
    faults_->outgoing.Hurry();
    writer_.Flush();
  }
  const bool truncates =
      requester_.in_message() || responder_.in_message() || !writer_.is_flushed();
  phase_ = truncates ? Phase::kEnded : Phase::kEnding;
  if (truncates) stream_->Abort();
}

std::unique_ptr<Closer> Connection::Leave(Time now) {
  UpdateCounters();
  if (phase_ == Phase::kEnded) return nullptr;
  writer_.UseTransit(nullptr);
  return std::make_unique<Closer>(
      Closer::Remains{std::move(stream_), std::move(reader_), std::move(writer_), guard_,
                      std::move(terminate_), shut_down_},
      std::min(close_deadline_, now + options_.timeout));
}

}  // namespace verbsd::iwarp
