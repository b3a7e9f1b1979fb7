#include "protocol/iwarp/requester.h"

#include <algorithm>

#include "protocol/assert.h"

namespace verbsd::iwarp {
namespace {

using verbs::Operation;
using wire::RdmapOpcode;
using wire::TermError;

bool IsSolicited(const verbs::SendRequest& work) { return work.flags & IBV_SEND_SOLICITED; }

RdmapOpcode SendOpcode(const verbs::SendRequest& work) {
  if (work.operation == Operation::kSendWithInvalidate) {
    return IsSolicited(work) ? RdmapOpcode::kSendSolicitedInvalidate : RdmapOpcode::kSendInvalidate;
  }
  return IsSolicited(work) ? RdmapOpcode::kSendSolicited : RdmapOpcode::kSend;
}

}  // namespace

Requester::Requester(verbs::QueuePair& qp, FpduWriter& writer, uint16_t ord)
    : qp_(qp),
      writer_(writer),
      ord_(ord),
      requests_(qp.send_queue_depth()),
      outstanding_(ord + 1) {}

// Sends the zero-length ready-to-receive (RTR) message (RFC 6581 9.2).
void Requester::SendRtr(RdmapOpcode rtr) {
  if (rtr == RdmapOpcode::kReadRequest) {
    rtr_.work = {.operation = Operation::kRead, .remote = {.rkey = kAnyStag}};
    SendReadRequest(rtr_);
  } else if (rtr == RdmapOpcode::kWrite) {
    writer_.AddEmptyWrite();
  } else {
    writer_.Add({.opcode = rtr, .msn = writer_.NextMsn(rtr)}, {});
  }
}

Progress Requester::Transmit() {
  VERBSD_ASSERT(writer_.has_room() && sent_ <= requests_.size());
  if (sent_ == requests_.size()) {
    verbs::SendRequest work;
    if (requests_.full() || !qp_.FetchSend(work)) return Progress::kNone;
    requests_.push_back({work});
  }
  Request& request = requests_[sent_];
  verbs::SendRequest& work = request.work;
  if (work.status != IBV_WC_SUCCESS || !(in_message_ || MayStart(request))) return Progress::kNone;

  if (work.is_local()) {
    qp_.ExecuteLocal(work);
  } else if (work.is_atomic()) {
    SendAtomicRequest(request);
  } else if (work.operation == Operation::kRead) {
    SendReadRequest(request);
  } else {
    const Progress progress = SendData(request);
    in_message_ = progress == Progress::kPart;
    if (in_message_) return progress;
    if (progress == Progress::kFault) qp_.Reject(work, IBV_WC_LOC_PROT_ERR, verbs::kBadGatherList);
  }
  if (work.status != IBV_WC_SUCCESS) return Progress::kNone;
  VERBSD_ASSERT(outstanding_.size() <= std::max<size_t>(ord_, 1));
  request.end = writer_.added();
  ++sent_;
  return Progress::kWhole;
}

// Applies the fence (RFC 5040 5.5) and the ORD (RFC 5040 6.1, and RFC 7306 5.2 for atomics).
bool Requester::MayStart(Request& request) {
  verbs::SendRequest& work = request.work;
  if ((work.flags & IBV_SEND_FENCE) && !outstanding_.empty()) return false;
  if (!work.awaits_response()) return true;
  if (ord_ == 0) {
    qp_.Reject(work, IBV_WC_LOC_QP_OP_ERR,
               "a READ or atomic needs an initiator_depth here, and responder_resources at the "
               "peer, of 1 or more");
  }
  return outstanding_.size() < ord_;
}

// Sends an RDMA Write (RFC 5040 5.1), with any Immediate Data (RFC 7306 6), or a Send (5040 5.3).
Progress Requester::SendData(Request& request) {
  const verbs::SendRequest& work = request.work;
  wire::Segment first{.stag = work.remote.rkey, .offset = work.remote.address};
  if (work.is_send()) {
    const RdmapOpcode opcode = SendOpcode(work);
    if (!in_message_) request.msn = writer_.NextMsn(opcode);
    first = {.opcode = opcode,
             .stag = wire::Invalidates(opcode) ? work.key_to_invalidate() : wire::MemoryKey{},
             .msn = request.msn};
  }
  const Progress progress =
      writer_.Add(first, work.length, request.progress, [&](uint32_t offset, uint32_t size) {
        return verbs::Gather(qp_.domain(), work, offset, size);
      });
  if (progress == Progress::kWhole && work.operation == Operation::kWriteWithImmediate) {
    const auto opcode =
        IsSolicited(work) ? RdmapOpcode::kImmediateSolicited : RdmapOpcode::kImmediate;
    writer_.Add({.opcode = opcode, .msn = writer_.NextMsn(opcode)},
                AsBytes(wire::ImmediateData{work.immediate_or_key}));
  }
  return progress;
}

// Sends a Read Request (RFC 5040 5.2.1). The Data Sink STag is the request's MSN and names no MR,
// so a Read can have a scatter list, and its buffer needs no remote write access.
void Requester::SendReadRequest(Request& request) {
  const verbs::SendRequest& work = request.work;
  request.msn = writer_.NextMsn(RdmapOpcode::kReadRequest);
  writer_.Add({.opcode = RdmapOpcode::kReadRequest, .msn = request.msn},
              AsBytes(wire::ReadRequest{.sink_stag = request.sink_stag(),
                                        .size = work.length,
                                        .source_stag = work.remote.rkey,
                                        .source_offset = work.remote.address}));
  outstanding_.push_back(&request);
}

// Verbs has no masked atomics, so the masks select the whole 64-bit word (RFC 7306 5.2.1).
void Requester::SendAtomicRequest(Request& request) {
  const verbs::RemoteAccess& remote = request.work.remote;
  request.msn = writer_.NextMsn(RdmapOpcode::kAtomicRequest);
  wire::AtomicRequest header{.opcode = wire::AtomicRequest::kFetchAdd,
                             .identifier = request.msn,
                             .stag = remote.rkey,
                             .offset = remote.address,
                             .add_or_swap = remote.compare_or_add,
                             .compare_mask = UINT64_MAX};
  if (request.work.operation == Operation::kCompareSwap) {
    header.opcode = wire::AtomicRequest::kCompareSwap;
    header.add_or_swap = remote.swap;
    header.add_or_swap_mask = UINT64_MAX;
    header.compare = remote.compare_or_add;
  }
  writer_.Add({.opcode = RdmapOpcode::kAtomicRequest, .msn = request.msn}, AsBytes(header));
  outstanding_.push_back(&request);
}

// A response must match the oldest outstanding request (RFC 5040 5.2.2, RFC 7306 5.2.2).
Failure<Fault> Requester::OnResponse(const wire::Segment& segment) {
  if (outstanding_.empty() || outstanding_.front()->work.is_atomic() == segment.tagged) {
    return Fault{TermError::kRdmapOpcode, "the peer sent a response that nothing asked for"};
  }
  Request& request = *outstanding_.front();
  Bytes data = segment.payload;
  if (!segment.tagged) {
    const auto response = Take<wire::AtomicResponse>(data);
    if (response.identifier != request.msn) {
      return Fault{TermError::kRdmapUnspecified, "an Atomic Response is for another request"};
    }
    const uint64_t value = response.original_value;
    return Place(request, 0, AsBytes(value), true);
  }

  if (!data.empty() && segment.stag != request.sink_stag()) {
    return Fault{TermError::kTaggedInvalidStag, "a Read Response is for another request"};
  }
  const uint32_t left = request.work.length - request.progress;
  if ((!data.empty() && segment.offset != request.progress) || data.size() > left ||
      (segment.last && data.size() != left)) {
    return Fault{TermError::kTaggedBounds, "a Read Response is not the bytes that were asked for"};
  }
  const uint32_t offset = request.progress;
  request.progress += static_cast<uint32_t>(data.size());
  return Place(request, offset, data, segment.last);
}

Failure<Fault> Requester::Place(Request& request, uint32_t offset, Bytes data, bool last) {
  const verbs::Domain& domain = qp_.domain();
  if (verbs::Scatter(domain, request.work.sges, offset, {data}) != IBV_WC_SUCCESS ||
      (last && domain.memory.Flush().failed())) {
    request.work.status = IBV_WC_LOC_PROT_ERR;
    return Fault{TermError::kDdpCatastrophic, verbs::kBadScatterList};
  }
  request.answered = last;
  if (last) outstanding_.pop_front();
  return {};
}

void Requester::Complete() {
  for (; sent_ > 0; --sent_, requests_.pop_front()) {
    const Request& request = requests_.front();
    if (request.work.awaits_response() ? !request.answered : request.end > writer_.written()) break;
    qp_.CompleteSend(request.work);
  }
}

bool Requester::oldest_has_failed() const {
  return sent_ == 0 && !requests_.empty() && requests_.front().work.status != IBV_WC_SUCCESS;
}

// A Read is matched by its sink STag if the Terminate has one, because Linux's siw garbles the MSN.
bool Requester::FailMatchingRequest(const wire::Segment& segment, ibv_wc_status status) {
  const auto matches = [&](const Request& request) {
    const verbs::SendRequest& work = request.work;
    if (segment.tagged) {
      return segment.opcode == RdmapOpcode::kWrite && work.is_write() && request.progress != 0 &&
             segment.stag == work.remote.rkey && segment.offset - work.remote.address < work.length;
    }
    if (segment.queue == wire::kSendQueue) return work.is_send() && segment.msn == request.msn;
    if (segment.queue != wire::kRequestQueue || !work.awaits_response() || request.answered) {
      return false;
    }
    if (segment.payload.size() != sizeof(wire::ReadRequest)) return segment.msn == request.msn;
    Bytes header = segment.payload;
    return Take<wire::ReadRequest>(header).sink_stag == request.sink_stag();
  };
  const auto found = std::ranges::find_if(requests_, matches);
  if (found != requests_.end()) found->work.status = status;
  return found != requests_.end();
}

bool Requester::FailOldestRequest(ibv_wc_status status) {
  if (!requests_.empty()) requests_.front().work.status = status;
  return !requests_.empty();
}

}  // namespace verbsd::iwarp
