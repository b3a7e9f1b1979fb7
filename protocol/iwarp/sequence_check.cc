#include "protocol/iwarp/sequence_check.h"

namespace verbsd::iwarp {
namespace {

using wire::RdmapOpcode;
using wire::TermError;

// These messages are shorter than the least MULPDU (RFC 5044 4.5), so they must be one segment.
std::optional<size_t> FixedSize(RdmapOpcode opcode) {
  if (opcode == RdmapOpcode::kReadRequest) return sizeof(wire::ReadRequest);
  if (opcode == RdmapOpcode::kAtomicRequest) return sizeof(wire::AtomicRequest);
  if (opcode == RdmapOpcode::kAtomicResponse) return sizeof(wire::AtomicResponse);
  if (wire::IsImmediate(opcode)) return sizeof(wire::ImmediateData);
  return std::nullopt;
}

}  // namespace

// Makes the checks of RFC 5041 7.1 that need no buffer. The responder makes the others.
Failure<Fault> SequenceCheck::CheckDdp(const wire::Segment& segment) const {
  if (segment.ddp_version != wire::Segment::kVersion) {
    return Fault{segment.tagged ? TermError::kTaggedVersion : TermError::kUntaggedVersion,
                 "the peer speaks another version of DDP"};
  }
  if (segment.tagged) return {};
  if (segment.queue > (extensions_ ? wire::kAtomicResponseQueue : wire::kTerminateQueue)) {
    return Fault{TermError::kUntaggedQueue, "the peer sent to a queue that does not exist"};
  }
  const Queue& queue = queues_[segment.queue];
  if (segment.msn != queue.msn) {
    return Fault{TermError::kUntaggedMsn, "the peer's messages are out of sequence"};
  }
  // Departure from RFC 5041, 5.3: segments must come in increasing MO order, which the RFC only
  // recommends. One offset for each queue is then enough to track a message.
  if (segment.offset != queue.offset) {
    return Fault{TermError::kUntaggedOffset, "the segments of a message are out of sequence"};
  }
  return {};
}

// Checks the version and opcode (RFC 5040 7.2), and the length (for example, RFC 7306 6.3).
Failure<Fault> SequenceCheck::CheckRdmap(const wire::Segment& segment) const {
  if (segment.rdmap_version != wire::Segment::kVersion) {
    return Fault{TermError::kRdmapVersion, "the peer speaks another version of RDMAP"};
  }
  const RdmapOpcode opcode = segment.opcode;
  if (opcode > (extensions_ ? RdmapOpcode::kAtomicResponse : RdmapOpcode::kTerminate)) {
    return Fault{TermError::kRdmapOpcode,
                 "the peer sent an unknown opcode, or an extension that is turned off here"};
  }
  if (segment.tagged != wire::IsTagged(opcode) || segment.queue != wire::QueueOf(opcode) ||
      (!segment.tagged && queues_[segment.queue].opcode.value_or(opcode) != opcode)) {
    return Fault{TermError::kRdmapOpcode, "the peer sent an opcode where it does not belong"};
  }
  const std::optional<size_t> size = FixedSize(opcode);
  if (size && (!segment.last || segment.payload.size() != size)) {
    return Fault{TermError::kRdmapUnspecified, "the peer sent a request of the wrong length"};
  }
  return {};
}

void SequenceCheck::Advance(const wire::Segment& segment) {
  if (segment.tagged) return;
  Queue& queue = queues_[segment.queue];
  queue = segment.last ? Queue{queue.msn + 1}
                       : Queue{queue.msn, queue.offset + segment.payload.size(), segment.opcode};
}

}  // namespace verbsd::iwarp
