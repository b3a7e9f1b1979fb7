#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "protocol/byte_stream.h"
#include "protocol/iwarp/closer.h"
#include "protocol/iwarp/fpdu_reader.h"
#include "protocol/iwarp/fpdu_writer.h"
#include "protocol/iwarp/requester.h"
#include "protocol/iwarp/responder.h"
#include "protocol/iwarp/sequence_check.h"
#include "protocol/iwarp/siw_guard.h"
#include "protocol/iwarp/startup.h"

namespace verbsd::iwarp {

// One RDMAP stream in MPA's Full Operation phase (RFC 5044 7.1). connection.cc has the data
// transfer, connection_end.cc the teardown, connection_faults.cc the injected faults, and
// connection_report.cc what the QP tells of the stream.
class Connection {
 public:
  Connection(verbs::QueuePair& qp, std::unique_ptr<ByteStream> stream, Scratch& scratch,
             const NegotiatedParams& negotiated);

  Requester& requester() { return requester_; }
  size_t segment_size() const { return stream_->segment_size(); }

  // Returns whether the send queue must still wait for a word from the peer.
  bool is_opening() const { return first_fpdu_deadline_ != kNever || guard_.is_opening(); }
  // Returns whether both ends may send, and the other has taken every FPDU that this one has
  // framed.
  bool IsInStepWith(const Connection& other) const {
    return !is_opening() && !other.is_opening() && writer_.position() == other.reader_.position();
  }

  void Start(Time now);
  // Receives and sends up to about `max_bytes` bytes each way. Returns the number of bytes moved.
  size_t Run(Time now, size_t max_bytes);
  // Follows each Run once the application has asked to disconnect.
  void Close(Time now);
  Time deadline() const {
    return std::min({first_fpdu_deadline_, run_again_at_, close_deadline_, guard_.deadline(),
                     faults_ ? faults_->deadline() : kNever});
  }
  void OnDeadline(Time now);
  void HurryDelayed();
  void UpdateCounters();
  verbs::Observation Observe(Time now);

  // Reports an error to the application and the peer. `ulpdu` is the failed segment, if any.
  void Terminate(const Fault& fault, Bytes ulpdu = {});
  // The QP calls this when it enters a state other than RTS or Closing.
  void Stop();
  bool has_stopped() const { return phase_ != Phase::kOpen; }
  // Follows Stop, and is the last call. Returns null if nothing is left to do on the stream.
  std::unique_ptr<Closer> Leave(Time now);

 private:
  // In kEnding the stream is to close gracefully, and in kEnded it is of no more use.
  enum class Phase : uint8_t { kOpen, kEnding, kEnded };

  // What the connection keeps while its QP has injected faults.
  struct Faults {
    Transit outgoing, incoming;
    Time read_at{};             // When the stream last gave bytes.
    uint64_t examined_end = 0;  // The FPDUs before this position have met the faults.

    Time deadline() const { return std::min(outgoing.deadline(), incoming.deadline()); }
  };

  void AdvanceFaults(Time now);
  // Returns the next FPDU as the faults leave it. One that they hold back is incomplete.
  wire::Fpdu PeekThroughFaults();
  wire::Fpdu Peek() { return faults_ ? PeekThroughFaults() : reader_.Peek(); }

  size_t Receive(Time now, size_t max_bytes);
  // Returns false if the FPDU is incomplete, must wait for a receive WR, or ended the stream.
  bool TakeFpdu(Time now, const wire::Fpdu& fpdu);
  bool IsRtrSend(const wire::Segment& segment) const;
  void AwaitReceive(Time now, Bytes ulpdu);
  Failure<Fault> Deliver(const wire::Segment& segment);
  size_t Send(size_t max_bytes);

  void SendTerminate(wire::TermError error, Bytes ulpdu);
  void OnTerminate(const wire::Terminate& terminate);
  void OnStreamEnd();
  void FailConnection(const verbs::Explanation& explanation, bool timed_out);
  bool is_drained() const;

  verbs::QueuePair& qp_;
  std::unique_ptr<ByteStream> stream_;
  const Options options_;
  const bool initiator_;
  const std::optional<wire::RdmapOpcode> rtr_;
  const std::optional<Fault> negotiation_error_;
  FpduReader reader_;
  FpduWriter writer_;
  SequenceCheck sequence_;
  Requester requester_;
  Responder responder_;
  SiwGuard guard_;
  std::unique_ptr<Faults> faults_;

  Phase phase_ = Phase::kOpen;
  bool fpdu_received_ = false;
  bool responding_ = false;  // True if the responder sends next, and false for the requester.
  bool shut_down_ = false;
  bool stalled_in_receive_ = false;
  bool was_held_back_ = false;
  Time first_fpdu_deadline_ = kNever;
  std::optional<Time> no_receive_since_;  // A message has waited for a receive WR since then.
  Time run_again_at_ = kNever;
  Time close_deadline_ = kNever;  // The peer must close its half by this time.
  // While closing: the bytes that have moved either way, and when the last of them did.
  std::optional<uint64_t> moved_;
  Time moved_at_{};
  std::vector<uint8_t> terminate_;  // The Terminate that the Closer is to send, or empty.

  // What the QP's counters include so far.
  struct {
    uint64_t fpdus = 0;
    uint64_t bytes = 0;
    ByteStream::Statistics tcp;
  } counted_;
  uint64_t observed_progress_ = 0;
  Time progress_observed_at_{};
};

}  // namespace verbsd::iwarp
