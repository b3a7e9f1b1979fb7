#include "protocol/verbs/direct_transfer.h"

#include <algorithm>

namespace verbsd::verbs {

// The application can shorten a WR that is under way, which then starts again.
DirectTransfer::DirectTransfer(QueuePair& requester, QueuePair& responder, SendRequest& request,
                               uint32_t& offset, uint32_t max_bytes)
    : requester_(requester),
      responder_(responder),
      request_(request),
      offset_(offset = offset < request.length ? offset : 0),
      end_(offset + std::min(request.length - offset, max_bytes)) {}

DirectTransfer::Outcome DirectTransfer::Execute() {
  if (request_.status != IBV_WC_SUCCESS) return Outcome::kDeclined;
  if (request_.is_local()) {
    requester_.ExecuteLocal(request_);
    return Outcome::kWhole;
  }
  const bool fetches = request_.awaits_response();
  if (!AreValid(requester_.domain(), request_.sges, fetches ? IBV_ACCESS_LOCAL_WRITE : 0)) {
    return Outcome::kDeclined;
  }
  const bool done = request_.is_send()     ? Send()
                    : request_.is_write()  ? Write()
                    : request_.is_atomic() ? UpdateAtomically()
                                           : request_.operation == Operation::kRead && Read();
  if (!done) return Outcome::kDeclined;
  if (!is_last_part()) return Outcome::kPart;

  // The message counts as one packet with no headers.
  QueuePair& source = fetches ? responder_ : requester_;
  QueuePair& sink = fetches ? requester_ : responder_;
  source.Count(PortCounter::kSentPkts);
  source.Count(PortCounter::kLocalPkts);
  source.Count(PortCounter::kSentBytes, request_.length);
  sink.Count(PortCounter::kRcvdPkts);
  sink.Count(PortCounter::kRcvdBytes, request_.length);
  return Outcome::kWhole;
}

// Hands `place` each piece that one read gives. It returns false if it cannot write it.
bool DirectTransfer::Copy(Gather& from, AddressSpace& to, auto place) {
  while (offset_ < end_) {
    const Bytes piece = from.Next();
    const bool placed = !piece.empty() && place(piece);
    if (to.Flush().failed() || !placed) return false;
    offset_ += static_cast<uint32_t>(piece.size());
  }
  return true;
}

// A zero length needs no key (IBTA C9-88, RFC 5041 5.2).
std::optional<Location> DirectTransfer::Target(unsigned access) const {
  if (!requester_.MayAsk(responder_, access)) return std::nullopt;
  if (request_.length == 0) return Location{};
  return responder_.domain().keys.Remote(responder_.accessor(), request_.remote.rkey,
                                         request_.remote.address, request_.length, access);
}

bool DirectTransfer::Send() {
  // A responder that was reset between two parts has dropped the receive that had the first.
  const bool has_receive = offset_ == 0 ? responder_.ClaimReceive() : responder_.holds_receive();
  if (!has_receive || request_.length > responder_.receive_capacity()) return false;
  Gather data(requester_.domain(), request_, offset_, end_ - offset_);
  const bool copied = Copy(data, responder_.domain().memory, [&](Bytes piece) {
    return responder_.PlaceInReceive(offset_, {piece},
                                     {.is_whole_receive = piece.size() == request_.length}) ==
           IBV_WC_SUCCESS;
  });
  return copied && (!is_last_part() || CompleteReceive(IBV_WC_RECV));
}

bool DirectTransfer::Write() {
  const std::optional<Location> target = Target(IBV_ACCESS_REMOTE_WRITE);
  const bool notifies = is_last_part() && request_.operation == Operation::kWriteWithImmediate;
  if (!target || (notifies && !responder_.ClaimReceive())) return false;
  AddressSpace& memory = responder_.domain().memory;
  Gather data(requester_.domain(), request_, offset_, end_ - offset_);
  const bool copied = Copy(data, memory, [&](Bytes piece) {
    memory.Write(*target + offset_, {piece},
                 {.ends_message = offset_ + piece.size() == request_.length});
    return true;
  });
  if (!copied || !is_last_part()) return copied;
  responder_.Count(PortCounter::kRxWriteRequests);
  return !notifies || CompleteReceive(IBV_WC_RECV_RDMA_WITH_IMM);
}

bool DirectTransfer::CompleteReceive(ibv_wc_opcode opcode) {
  ibv_wc completion{
      .opcode = opcode, .byte_len = request_.length, .src_qp = responder_.attributes().dest_qp_num};
  if (request_.operation == Operation::kSendWithInvalidate) {
    const MemoryKey key = request_.key_to_invalidate();
    if (responder_.domain().keys.Invalidate(responder_.accessor(), key)) return false;
    completion.wc_flags = IBV_WC_WITH_INV;
    completion.invalidated_rkey = ToInteger(key);
  } else if (request_.operation != Operation::kSend) {
    completion.wc_flags = IBV_WC_WITH_IMM;
    completion.imm_data = request_.immediate_or_key;
  }
  responder_.CompleteReceive(completion, request_.flags & IBV_SEND_SOLICITED);
  return true;
}

bool DirectTransfer::Read() {
  const std::optional<Location> source = Target(IBV_ACCESS_REMOTE_READ);
  if (!source) return false;
  const Domain& domain = requester_.domain();
  Gather data(responder_.domain(), *source + offset_, end_ - offset_);
  const bool copied = Copy(data, domain.memory, [&](Bytes piece) {
    return Scatter(domain, request_.sges, offset_, {piece}) == IBV_WC_SUCCESS;
  });
  if (copied && is_last_part()) responder_.Count(PortCounter::kRxReadRequests);
  return copied;
}

// An atomic cannot be repeated, so once it has run, a fault in the requester's buffer fails the WR.
bool DirectTransfer::UpdateAtomically() {
  const std::optional<Location> word = Target(IBV_ACCESS_REMOTE_ATOMIC);
  const RemoteAccess& remote = request_.remote;
  if (!word || remote.address % sizeof(uint64_t) != 0) return false;
  const std::optional<uint64_t> before = responder_.domain().memory.Update(
      *word, request_.operation == Operation::kCompareSwap
                 ? AtomicOperation{.compare = remote.compare_or_add, .operand = remote.swap}
                 : AtomicOperation{.operand = remote.compare_or_add});
  if (!before) return false;
  responder_.Count(PortCounter::kRxAtomicRequests);
  const Domain& domain = requester_.domain();
  const ibv_wc_status status = Scatter(domain, request_.sges, 0, {AsBytes(*before)});
  if (domain.memory.Flush().failed() || status != IBV_WC_SUCCESS) {
    requester_.Reject(request_, IBV_WC_LOC_PROT_ERR, kBadScatterList);
  }
  return true;
}

}  // namespace verbsd::verbs
