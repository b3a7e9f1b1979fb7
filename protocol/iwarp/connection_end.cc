#include <cerrno>

#include <absl/strings/str_cat.h>

#include "protocol/iwarp/connection.h"

// How a connection ends: in order, by Terminate, or by being lost.
namespace verbsd::iwarp {
namespace {

using wire::TermType;

// What an error means in verbs, to the end that caused it and to the one that found it.
struct Meaning {
  ibv_wc_status status;
  ibv_event_type event;
  std::optional<PortCounter> at_requester;
  std::optional<PortCounter> at_responder;
};

Meaning MeaningOf(wire::TermError error) {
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
                      absl::Hex(number & 0xff, absl::kZeroPad2), " (", wire::InfoOf(error).words,
                      ")");
}

}  // namespace

Connection::~Connection() { Stop(); }

void Connection::Terminate(const Fault& fault, Bytes ulpdu) {
  const Meaning meaning = MeaningOf(fault.error);
  const bool has_receive = fault.receive_status != IBV_WC_WR_FLUSH_ERR;
  if (meaning.at_responder) qp_.Count(*meaning.at_responder);
  qp_.owner().OnFailure(has_receive ? fault.receive_status : meaning.status,
                        absl::StrCat(shut_down_ ? "closed too soon to send " : "sent ",
                                     Describe(fault.error), ": ", fault.why)
                            .c_str());
  SendTerminate(fault.error, ulpdu);
  qp_.Fail(fault.receive_status);
  if (!has_receive) qp_.owner().OnEvent(meaning.event);
}

// What came before the fault was good, and is in place before the application hears of it.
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

// A Send or Write has usually completed by now, and then only an event can tell of it.
void Connection::OnTerminate(const wire::Terminate& terminate) {
  const Meaning meaning = MeaningOf(terminate.error);
  qp_.Count(wire::InfoOf(terminate.error).received);
  if (meaning.at_requester) qp_.Count(*meaning.at_requester);
  qp_.owner().OnFailure(meaning.status,
                        absl::StrCat("the peer sent ", Describe(terminate.error)).c_str());
  if (!qp_.domain().memory.Flush().failed()) requester_.Complete();
  const bool blamed = terminate.culprit && requester_.Blame(*terminate.culprit, meaning.status);
  phase_ = Phase::kStopped;
  qp_.Fail();
  if (!blamed) qp_.owner().OnEvent(meaning.event);
}

void Connection::OnStreamEnd() {
  requester_.Complete();
  const bool ended = stream_->condition() == ByteStream::Condition::kEnded;
  const bool in_message =
      !reader_.is_between_fpdus() || sequence_.in_message() || responder_.in_write();
  if (shut_down_ || (ended && !in_message)) return qp_.Fail();
  if (ended) return Lose("the peer closed the connection in the middle of a message", false);
  const bool reset = stream_->error() == ECONNRESET || stream_->error() == EPIPE;
  Lose(reset ? "the peer reset the connection" : "the peer does not answer: is its host still up?",
       !reset);
}

void Connection::Lose(const char* why, bool timed_out) {
  const ibv_wc_status status = timed_out ? IBV_WC_RETRY_EXC_ERR : IBV_WC_WR_FLUSH_ERR;
  qp_.Count(PortCounter::kConnectionsLost);
  qp_.owner().OnFailure(status, why);
  const bool blamed = timed_out && requester_.BlameOldest(status);
  stream_->Abort();
  qp_.Fail();
  if (!blamed) qp_.owner().OnEvent(IBV_EVENT_QP_FATAL);
}

bool Connection::is_drained() const {
  return requester_.is_idle() && !responder_.owes_responses() &&
         writer_.written() == writer_.added();
}

void Connection::CloseWhenDrained(Time now) {
  give_up_at_ = std::min(give_up_at_, now + options_.timeout);
  if (is_drained()) Shutdown();
}

void Connection::Shutdown() {
  if (!std::exchange(shut_down_, true)) stream_->Shutdown();
}

// A reset would discard what the stream holds, and the application has been told that this is sent.
// So it is kept for when a message would be cut short anyway.
void Connection::Stop() {
  hold_until_ = retry_at_ = kNever;
  if (phase_ != Phase::kOpen) return;
  phase_ = Phase::kStopped;
  if (requester_.in_message() || responder_.in_message() || writer_.written() != writer_.added()) {
    stream_->Abort();
  }
}

// Closing on unread bytes is a reset, which could overtake the Terminate. So it reads to the end.
bool Connection::Linger(Time now) {
  if (phase_ == Phase::kStopped) return false;
  give_up_at_ = std::min(give_up_at_, now + options_.timeout);
  writer_.Flush();
  if (!writer_.has_backlog()) Shutdown();
  if (stream_->Read(scratch_.incoming) != 0) qp_.owner().Wake();
  const ByteStream::Condition condition = stream_->condition();
  return condition == ByteStream::Condition::kOpen ||
         (condition == ByteStream::Condition::kEnded && !shut_down_);
}

}  // namespace verbsd::iwarp
