#include "protocol/roce/reassembler.h"

namespace verbsd::roce {
namespace {

// A write to memory is tagged with its packet's PSN, and this bit if it went to a receive.
constexpr uint32_t kInReceive = 1U << 24;

RequestFault BadReceive(uint32_t psn) {
  return {wire::NakCode::kRemoteOperationalError, psn, IBV_WC_LOC_PROT_ERR, verbs::kBadScatterList};
}

}  // namespace

bool Reassembler::ClaimReceiveFor(const wire::Packet& packet) {
  if (!packet.is(wire::kSend | wire::kHasImmediate) || qp_.ClaimReceive()) return true;
  qp_.CountDrop(PortCounter::kOutOfBuffer);
  return false;
}

Failure<RequestFault> Reassembler::Place(const wire::Packet& packet) {
  if (auto fault = CheckSequence(packet)) return fault;
  if (packet.is(wire::kFirst)) {
    kind_ = packet.is(wire::kSend) ? wire::kSend : wire::kWrite;
    offset_ = 0;
    target_ = packet.reth;
  }
  unflushed_ = true;
  if (auto fault = kind_ == wire::kSend ? PlaceSend(packet) : PlaceWrite(packet)) return fault;
  offset_ += static_cast<uint32_t>(packet.payloads().size());

  if (!packet.is(wire::kLast)) return {};
  if (kind_ == wire::kWrite) qp_.Count(PortCounter::kRxWriteRequests);
  kind_ = 0;
  return packet.is(wire::kSend | wire::kHasImmediate) ? CompleteReceive(packet)
                                                      : Failure<RequestFault>();
}

// Checks the opcode sequence (IBTA C9-81) and the payload length (IBTA 9.7.4.1.6).
Failure<RequestFault> Reassembler::CheckSequence(const wire::Packet& packet) const {
  if (packet.is(wire::kFirst) ? in_message() : !packet.is(kind_)) {
    return RequestFault::Invalid(packet.psn, "the peer's opcodes are out of sequence");
  }
  const size_t size = packet.payload.size();
  if (size > qp_.mtu() || (!packet.is(wire::kLast) && size != qp_.mtu())) {
    return RequestFault::Invalid(packet.psn, "the peer uses another path MTU");
  }
  return {};
}

Failure<RequestFault> Reassembler::PlaceSend(const wire::Packet& packet) {
  const ibv_wc_status status =
      offset_ + packet.payloads().size() > verbs::kMaxMessageSize
          ? IBV_WC_LOC_LEN_ERR
          : qp_.PlaceInReceive(
                offset_, packet.payloads(),
                {.tag = packet.psn | kInReceive,
                 .is_whole_receive = packet.is(wire::kFirst) && packet.is(wire::kLast)});
  if (status == IBV_WC_SUCCESS) return {};
  if (status != IBV_WC_LOC_LEN_ERR) return BadReceive(packet.psn);
  return RequestFault{wire::NakCode::kInvalidRequest, packet.psn, status, verbs::kShortReceive};
}

Failure<RequestFault> Reassembler::PlaceWrite(const wire::Packet& packet) {
  if (!(qp_.attributes().qp_access_flags & IBV_ACCESS_REMOTE_WRITE)) {
    return RequestFault::Invalid(packet.psn, "the QP's access flags do not allow remote writes");
  }
  const uint32_t left = target_.dma_length - offset_;
  const bool last = packet.is(wire::kLast);
  const size_t size = packet.payloads().size();
  if (left > verbs::kMaxMessageSize || (last ? size != left : size >= left)) {
    return RequestFault::Invalid(packet.psn, "a WRITE is not as long as its first packet said");
  }
  if (left == 0) return {};  // A zero-length WRITE needs no R_Key (IBTA C9-88).

  // The whole remainder is checked, so that a WRITE which overruns its MR changes nothing.
  const auto to =
      qp_.domain().keys.Remote(qp_.accessor(), target_.rkey, target_.virtual_address + offset_,
                               left, IBV_ACCESS_REMOTE_WRITE);
  if (!to) return RequestFault::BadKey(packet.psn);
  if (!packet.placed) qp_.domain().memory.Write(*to, packet.payloads(), {packet.psn, last});
  return {};
}

// The application sees no reordering: earlier messages are placed, and the last packet waits.
bool Reassembler::PlaceOutOfOrder(const wire::Packet& packet, uint32_t next_psn, uint64_t ahead) {
  const uint32_t mtu = qp_.mtu();
  const uint64_t offset = offset_ + ahead * mtu;
  if (kind_ != wire::kWrite || packet.opcode != wire::Opcode::kWriteMiddle ||
      packet.payload.size() != mtu || offset + mtu >= target_.dma_length ||
      !(qp_.attributes().qp_access_flags & IBV_ACCESS_REMOTE_WRITE)) {
    return false;
  }
  const auto to = qp_.domain().keys.Remote(
      qp_.accessor(), target_.rkey, target_.virtual_address + offset, mtu, IBV_ACCESS_REMOTE_WRITE);
  if (!to) return false;
  // The tag is the ePSN, so that the NAK for a fault does not acknowledge the gap.
  qp_.domain().memory.Write(*to, {packet.payload}, {.tag = next_psn});
  unflushed_ = true;
  return true;
}

Failure<RequestFault> Reassembler::CompleteReceive(const wire::Packet& packet) {
  if (auto fault = Flush()) return fault;
  if (const auto status = qp_.InjectReceiveFailure()) {
    return RequestFault{wire::NakCode::kRemoteOperationalError, packet.psn, *status,
                        verbs::kInjectedFault};
  }
  ibv_wc completion{.opcode = packet.is(wire::kSend) ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                    .byte_len = offset_,
                    .src_qp = qp_.attributes().dest_qp_num};
  if (packet.is(wire::kHasImmediate)) {
    completion.wc_flags = IBV_WC_WITH_IMM;
    completion.imm_data = packet.immediate;
  } else if (packet.is(wire::kHasIeth)) {
    if (const auto failure = qp_.domain().keys.Invalidate(qp_.accessor(), packet.invalidate_rkey)) {
      return RequestFault::Denied(packet.psn, *failure);
    }
    completion.wc_flags = IBV_WC_WITH_INV;
    completion.invalidated_rkey = ToInteger(packet.invalidate_rkey);
  }
  qp_.CompleteReceive(completion, packet.solicited);
  return {};
}

Failure<RequestFault> Reassembler::Flush() {
  if (!std::exchange(unflushed_, false)) return {};
  const std::optional<uint32_t> tag = qp_.domain().memory.Flush().failed_tag;
  if (!tag) return {};
  return (*tag & kInReceive) ? BadReceive(*tag & wire::kPsnMask) : RequestFault::Unmapped(*tag);
}

}  // namespace verbsd::roce
