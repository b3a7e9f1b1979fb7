#include "protocol/iwarp/responder.h"

#include <array>
#include <utility>

namespace verbsd::iwarp {
namespace {

using wire::RdmapOpcode;
using wire::TermError;

// DDP reports a Write's errors (RFC 5041 7.1), and RDMAP those of a request (RFC 5040 7.2).
// Departure from RFC 5040, 4.8: a Write without access rights gets an RDMAP Remote Protection
// Error, because DDP has no code for that.
struct AccessError {
  TermError of_write;
  TermError of_request;
  const char* why;
};

// This table is indexed by verbs::KeyFault.
constexpr std::array<AccessError, 5> kAccessErrors{{
    {TermError::kTaggedInvalidStag, TermError::kRdmapInvalidStag,
     "the peer used an rkey that is wrong or stale"},
    {TermError::kTaggedOtherStream, TermError::kRdmapOtherStream,
     "the peer used an rkey of another PD, or a window of another QP"},
    {TermError::kRdmapAccess, TermError::kRdmapAccess,
     "the peer used an rkey whose access flags do not allow that"},
    {TermError::kTaggedWrap, TermError::kRdmapWrap, "the peer named a range that wraps"},
    {TermError::kTaggedBounds, TermError::kRdmapBounds,
     "the peer named a range outside its rkey's region"},
}};

}  // namespace

// The STag of a zero-length Write or Read must not be checked (RFC 5041 5.2, RFC 5040 5.2.1).
Failure<Fault> Responder::CheckAccess(wire::MemoryKey stag, uint64_t offset, uint64_t length,
                                      unsigned access, verbs::Location& out) const {
  if (length == 0) return {};
  const verbs::KeyTable& keys = qp_.domain().keys;
  if (const auto location = keys.Remote(qp_.accessor(), stag, offset, length, access)) {
    out = *location;
    return {};
  }
  const AccessError& error = kAccessErrors[static_cast<size_t>(
      keys.DiagnoseRemote(qp_.accessor(), stag, offset, length, access))];
  return Fault{access == IBV_ACCESS_REMOTE_WRITE ? error.of_write : error.of_request, error.why};
}

Failure<Fault> Responder::OnWrite(const wire::Segment& segment) {
  verbs::Location to;
  const Bytes data = segment.payload;
  if (auto fault =
          CheckAccess(segment.stag, segment.offset, data.size(), IBV_ACCESS_REMOTE_WRITE, to)) {
    return fault;
  }
  if (!data.empty()) qp_.domain().memory.Write(to, {data}, {.ends_message = segment.last});
  if (!in_write_) write_length_ = 0;
  in_write_ = !segment.last;
  write_length_ += static_cast<uint32_t>(data.size());
  if (segment.last) qp_.Count(PortCounter::kRxWriteRequests);
  return {};
}

// Handles the four Send message types (RFC 5040 5.3).
Failure<Fault> Responder::OnSend(const wire::Segment& segment) {
  const uint64_t end = segment.offset + segment.payload.size();
  if (end > qp_.receive_capacity()) {
    return Fault{TermError::kUntaggedTooLong, verbs::kShortReceive, IBV_WC_LOC_LEN_ERR};
  }
  ibv_wc completion{.opcode = IBV_WC_RECV, .byte_len = static_cast<uint32_t>(end)};
  const verbs::Domain& domain = qp_.domain();
  if (segment.last && wire::Invalidates(segment.opcode)) {
    if (const auto failure = domain.keys.Invalidate(qp_.accessor(), segment.stag)) {
      return Fault{TermError::kRdmapCannotInvalidate, *failure};
    }
    completion.wc_flags = IBV_WC_WITH_INV;
    completion.invalidated_rkey = ToInteger(segment.stag);
  }
  if (qp_.PlaceInReceive(segment.offset, {segment.payload},
                         {.is_whole_receive = segment.offset == 0 && segment.last}) !=
          IBV_WC_SUCCESS ||
      (segment.last && domain.memory.Flush().failed())) {
    return Fault{TermError::kDdpCatastrophic, verbs::kBadScatterList, IBV_WC_LOC_PROT_ERR};
  }
  write_length_ = 0;
  return segment.last ? CompleteReceive(completion, segment) : Failure<Fault>();
}

Failure<Fault> Responder::CompleteReceive(const ibv_wc& completion, const wire::Segment& segment) {
  if (const auto status = qp_.InjectReceiveFailure()) {
    return Fault{TermError::kDdpCatastrophic, verbs::kInjectedFault, *status};
  }
  qp_.CompleteReceive(completion, wire::IsSolicited(segment.opcode));
  return {};
}

// Departure from RFC 7306, 6.1: only four of the eight bytes are delivered, as ibv_wc has no more.
Failure<Fault> Responder::OnImmediate(const wire::Segment& segment) {
  if (qp_.domain().memory.Flush().failed()) return kUnmapped;
  Bytes data = segment.payload;
  return CompleteReceive({.opcode = IBV_WC_RECV_RDMA_WITH_IMM,
                          .byte_len = std::exchange(write_length_, 0),
                          .imm_data = Take<wire::ImmediateData>(data).value,
                          .wc_flags = IBV_WC_WITH_IMM},
                         segment);
}

// Queues a Read Request (RFC 5040 5.2.1) or an Atomic Request, within the IRD (RFC 5040 6.1).
Failure<Fault> Responder::OnRequest(const wire::Segment& segment) {
  if (responses_.full()) {
    return Fault{TermError::kUntaggedNoBuffer,
                 "the peer has more READs and atomics outstanding than responder_resources allows"};
  }
  Bytes header = segment.payload;
  if (segment.opcode == RdmapOpcode::kAtomicRequest) {
    return OnAtomic(Take<wire::AtomicRequest>(header));
  }
  const auto read = Take<wire::ReadRequest>(header);
  verbs::Location unused;
  if (auto fault = CheckAccess(read.source_stag, read.source_offset, read.size,
                               IBV_ACCESS_REMOTE_READ, unused)) {
    return fault;
  }
  responses_.push_back({segment.msn, read});
  qp_.Count(PortCounter::kRxReadRequests);
  return {};
}

// Executes a FetchAdd (RFC 7306 5.1.1) or a CmpSwap (5.1.2) at once, and queues the response.
Failure<Fault> Responder::OnAtomic(const wire::AtomicRequest& request) {
  verbs::AtomicOperation operation{.operand = request.add_or_swap};
  const uint32_t opcode = request.opcode & wire::AtomicRequest::kOpcodeMask;
  if (opcode == wire::AtomicRequest::kCompareSwap) {
    operation.compare = request.compare;
    operation.compare_mask = request.compare_mask;
    operation.swap_mask = request.add_or_swap_mask;
  } else if (opcode == wire::AtomicRequest::kFetchAdd) {
    operation.field_ends = request.add_or_swap_mask;
  } else {
    return Fault{TermError::kRdmapOpcode, "the peer asked for an unknown atomic"};
  }
  if (request.offset % sizeof(uint64_t) != 0) {
    return Fault{TermError::kRdmapStreamFatal, "an atomic is not aligned to 8 bytes"};
  }
  verbs::Location word;
  if (auto fault = CheckAccess(request.stag, request.offset, sizeof(uint64_t),
                               IBV_ACCESS_REMOTE_ATOMIC, word)) {
    return fault;
  }

  verbs::AddressSpace& memory = qp_.domain().memory;
  if (memory.Flush().failed()) return kUnmapped;
  const std::optional<uint64_t> before = memory.Update(word, operation);
  if (!before) return kUnmapped;
  responses_.push_back({.atomic = wire::AtomicResponse{request.identifier, *before}});
  qp_.Count(PortCounter::kRxAtomicRequests);
  return {};
}

Progress Responder::Transmit() {
  if (responses_.empty()) return Progress::kNone;
  auto& [msn, read, atomic, sent] = responses_.front();
  Progress progress = Progress::kWhole;
  if (atomic) {
    constexpr auto kOpcode = RdmapOpcode::kAtomicResponse;
    writer_.Add({.opcode = kOpcode, .msn = writer_.NextMsn(kOpcode)}, AsBytes(*atomic));
  } else {
    // The STag is checked again, because it may have been invalidated since the last turn.
    verbs::Location from;
    if (const auto fault = CheckAccess(read.source_stag, read.source_offset, read.size,
                                       IBV_ACCESS_REMOTE_READ, from)) {
      fault_ = *fault;
      return Progress::kFault;
    }
    progress = writer_.Add(
        {.opcode = RdmapOpcode::kReadResponse, .stag = read.sink_stag, .offset = read.sink_offset},
        read.size, sent, [&](uint32_t offset, uint32_t size) {
          return verbs::Gather(qp_.domain(), from + offset, size);
        });
  }
  if (progress == Progress::kWhole) responses_.pop_front();
  return progress;
}

// Departure from RFC 5040, 4.8: the offsets and size are not advanced past the bytes already sent.
// The original header is enough to identify the request.
std::vector<uint8_t> Responder::CurrentReadRequest() const {
  const Response& response = responses_.front();
  std::vector<uint8_t> ulpdu(sizeof(wire::UntaggedHeader) + sizeof response.read);
  MutableBytes rest =
      wire::EmitSegmentHeader({.opcode = RdmapOpcode::kReadRequest, .msn = response.msn}, ulpdu);
  Put(rest, response.read);
  return ulpdu;
}

}  // namespace verbsd::iwarp
