#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include "protocol/byte_stream.h"
#include "protocol/iwarp/fpdu_reader.h"
#include "protocol/iwarp/fpdu_writer.h"
#include "protocol/iwarp/requester.h"
#include "protocol/iwarp/responder.h"
#include "protocol/iwarp/sequence_check.h"
#include "protocol/iwarp/startup.h"

namespace verbsd::iwarp {

// One RDMAP stream in full operation. connection.cc moves its messages, and connection_end.cc has
// the ways in which it ends.
class Connection {
 public:
  Connection(verbs::QueuePair& qp, std::unique_ptr<ByteStream> stream, Scratch& scratch,
             const Agreement& agreement);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  Requester& requester() { return requester_; }

  bool is_holding() const { return hold_until_ != kNever; }

  void Start(Time now);
  // Receives and sends up to about `most` bytes each way. Returns how many.
  size_t Run(Time now, size_t most);
  Time deadline() const { return std::min({hold_until_, retry_at_, give_up_at_}); }
  void OnDeadline(Time now);

  // Tells the application and the peer. `ulpdu` is the segment at fault, if there is one.
  void Terminate(const Fault& fault, Bytes ulpdu = {});
  // The QP has left RTS and Closing.
  void Stop();
  bool has_stopped() const { return phase_ >= Phase::kTerminate; }
  // After Stop. True while a Terminate has yet to reach the peer.
  bool Linger(Time now);

 private:
  enum class Phase : uint8_t { kOpen, kTerminate, kStopped };

  size_t Receive(Time now, size_t most);
  // False if the FPDU must wait, or was the last.
  bool TakeFpdu(Time now, const wire::Fpdu& fpdu);
  bool IsRtrSend(const wire::Segment& segment) const;
  void AwaitReceive(Time now, Bytes ulpdu);
  Failure<Fault> Deliver(const wire::Segment& segment);
  size_t Send(size_t most);

  void SendTerminate(wire::TermError error, Bytes ulpdu);
  void OnTerminate(const wire::Terminate& terminate);
  void OnStreamEnd();
  void Lose(const char* why, bool timed_out);
  void CloseWhenDrained(Time now);
  void Shutdown();
  bool is_drained() const;

  verbs::QueuePair& qp_;
  std::unique_ptr<ByteStream> stream_;
  Scratch& scratch_;
  const Options options_;
  const bool initiator_;
  const std::optional<wire::RdmapOpcode> rtr_;
  const std::optional<wire::TermError> objection_;
  FpduReader reader_;
  FpduWriter writer_;
  SequenceCheck sequence_;
  Requester requester_;
  Responder responder_;

  Phase phase_ = Phase::kOpen;
  bool heard_ = false;       // An FPDU has come.
  bool responding_ = false;  // Whose message is next, or under way.
  bool shut_down_ = false;
  Time hold_until_ = kNever;  // Until then, or the first FPDU, the responder sends nothing.
  std::optional<Time> waiting_since_;  // For a receive to be posted.
  Time retry_at_ = kNever;
  Time give_up_at_ = kNever;  // On the peer closing its half.
};

}  // namespace verbsd::iwarp
