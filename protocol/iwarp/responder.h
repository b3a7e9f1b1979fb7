#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <boost/circular_buffer.hpp>

#include "protocol/iwarp/fault.h"
#include "protocol/iwarp/fpdu_writer.h"
#include "protocol/verbs/queue_pair.h"

namespace verbsd::iwarp {

// Places the peer's Writes and Sends, and answers its Read and Atomic Requests in order
// (RFC 5040 5.5, RFC 7306 5.4). Each handler takes a segment that has passed SequenceCheck.
class Responder {
 public:
  Responder(verbs::QueuePair& qp, FpduWriter& writer, uint16_t ird)
      : qp_(qp), writer_(writer), responses_(ird) {}

  Failure<Fault> OnWrite(const wire::Segment& segment);
  // OnSend and OnImmediate require that the QP has claimed a receive WR.
  Failure<Fault> OnSend(const wire::Segment& segment);
  Failure<Fault> OnImmediate(const wire::Segment& segment);
  Failure<Fault> OnRequest(const wire::Segment& segment);

  // Sends all or part of one response. The writer must have room. After kFault, see fault().
  Progress Transmit();
  const Fault& fault() const { return fault_; }
  // Rebuilds the Read Request that is being answered, for a Terminate to include.
  std::vector<uint8_t> CurrentReadRequest() const;

  bool owes_responses() const { return !responses_.empty(); }
  bool in_message() const { return owes_responses() && responses_.front().sent != 0; }
  bool in_write() const { return in_write_; }

 private:
  struct Response {
    uint32_t msn = 0;
    wire::ReadRequest read;
    std::optional<wire::AtomicResponse> atomic;
    uint32_t sent = 0;
  };

  Failure<Fault> CompleteReceive(const ibv_wc& completion, const wire::Segment& segment);
  Failure<Fault> OnAtomic(const wire::AtomicRequest& request);
  Failure<Fault> CheckAccess(wire::MemoryKey stag, uint64_t offset, uint64_t length,
                             unsigned access, verbs::Location& out) const;

  verbs::QueuePair& qp_;
  FpduWriter& writer_;
  boost::circular_buffer<Response> responses_;
  Fault fault_ = kUnmapped;
  bool in_write_ = false;
  uint32_t write_length_ = 0;  // An Immediate Data completion reports this length.
};

}  // namespace verbsd::iwarp
