#include "protocol/iwarp/sequence_check.h"

namespace verbsd::iwarp {
namespace {

using wire::RdmapOpcode;
using wire::TermError;

// These messages are shorter than any MULPDU, so they come in one segment.
std::optional<size_t> FixedSize(RdmapOpcode opcode) {
  if (opcode == RdmapOpcode::kReadRequest) return sizeof(wire::ReadRequest);
  if (opcode == RdmapOpcode::kAtomicRequest) return sizeof(wire::AtomicRequest);
  if (opcode == RdmapOpcode::kAtomicResponse) return sizeof(wire::AtomicResponse);
  if (wire::IsImmediate(opcode)) return sizeof(wire::ImmediateData);
  return std::nullopt;
}

}  // namespace

Failure<Fault> SequenceCheck::Check(const wire::Segment& segment) const {
  if (auto fault = CheckDdp(segment)) return fault;
  return CheckRdmap(segment);
}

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
  if (segment.offset != queue.offset) {
    return Fault{TermError::kUntaggedOffset, "the segments of a message are out of sequence"};
  }
  return {};
}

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
  if (const auto size = FixedSize(opcode);
      size && (!segment.last || segment.payload.size() != size))
    return Fault{TermError::kRdmapUnspecified, "the peer sent a request of the wrong length"};
  return {};
}

void SequenceCheck::Advance(const wire::Segment& segment) {
  if (segment.tagged) return;
  Queue& queue = queues_[segment.queue];
  queue = segment.last ? Queue{queue.msn + 1}
                       : Queue{queue.msn, queue.offset + segment.payload.size(), segment.opcode};
}

}  // namespace verbsd::iwarp
