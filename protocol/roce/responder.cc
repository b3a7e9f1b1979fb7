#include "protocol/roce/responder.h"

#include <algorithm>

#include "protocol/assert.h"

namespace verbsd::roce {
namespace {

using wire::Aeth;
using wire::NakCode;
using wire::Opcode;

constexpr wire::OpcodeFamily kReadResponse{Opcode::kReadResponseFirst, Opcode::kReadResponseMiddle,
                                           Opcode::kReadResponseLast, Opcode::kReadResponseOnly};

// Hardware answers each READ before the next has arrived, so programs get away with declaring too
// few. We take a burst at a time, and need the slack.
constexpr size_t kMinResources = 16;

constexpr uint32_t kWordSize = sizeof(uint64_t);

ibv_event_type EventFor(NakCode code) {
  if (code == NakCode::kInvalidRequest) return IBV_EVENT_QP_REQ_ERR;
  return code == NakCode::kRemoteAccessError ? IBV_EVENT_QP_ACCESS_ERR : IBV_EVENT_QP_FATAL;
}

}  // namespace

void Responder::Start(wire::Psn first_psn) {
  expected_ = first_psn;
  msn_ = 0;
}

void Responder::Resize() {
  resources_.rset_capacity(std::max<size_t>(qp_.attributes().max_dest_rd_atomic, kMinResources));
}

void Responder::Stop() {
  // A write that fails now belongs to a request that will never be acknowledged.
  if (const auto fault = reassembler_.Flush()) expected_ = wire::RestorePsn(fault->psn, expected_);
  reassembler_.AbandonMessage();
  resources_.clear();
  responding_ = awaiting_retry_ = false;
  syndrome_due_.reset();
  fault_.reset();
}

void Responder::OnRequest(const wire::Packet& packet) {
  if (fault_) return qp_.Count(PortCounter::kDropQpState);
  const wire::Psn psn = wire::RestorePsn(packet.psn, expected_);
  if (psn < expected_) return OnDuplicate(psn, packet);
  if (psn > expected_) {
    qp_.Count(PortCounter::kOutOfSequence);
    if (!std::exchange(awaiting_retry_, true)) syndrome_due_ = Aeth::Nak(NakCode::kSequenceError);
    return;
  }

  // A NAK that has not left yet is out of date, but the ACK that it stood for is still owed.
  if (std::exchange(awaiting_retry_, false) && syndrome_due_) syndrome_due_ = Aeth::kAck;
  if (packet.is(wire::kSend | wire::kWrite)) return OnSegment(packet);
  if (const auto fault = Execute(packet)) FailRequest(*fault);
}

// Nothing is carried out twice but a READ, which is harmless (9.7.4.1.1).
void Responder::OnDuplicate(wire::Psn psn, const wire::Packet& packet) {
  qp_.Count(PortCounter::kDuplicateRequest);
  if (packet.is(wire::kSend | wire::kWrite)) {
    if (!syndrome_due_) OweAck(packet);
    return;
  }
  const auto resource = std::ranges::find_if(
      resources_, [&](const Resource& r) { return r.first <= psn && psn < r.end; });
  if (resource == resources_.end() || resource->opcode != packet.opcode) return;
  if (packet.opcode == Opcode::kReadRequest) {
    if (psn + qp_.PacketsFor(packet.reth.dma_length) > resource->end ||
        !(qp_.attributes().qp_access_flags & IBV_ACCESS_REMOTE_READ)) {
      return;
    }
    resource->start = psn;
    resource->source = packet.reth;
  }
  resource->sent = 0;
  resource->on_leg = packet.on_bulk_leg();
  resource->pending = responding_ = true;
}

void Responder::OnSegment(const wire::Packet& packet) {
  if (!reassembler_.IsReadyFor(packet)) {
    syndrome_due_ = Aeth::RnrNak(qp_.attributes().min_rnr_timer);
    awaiting_retry_ = true;
    return;
  }
  if (const auto fault = reassembler_.Place(packet)) return FailRequest(*fault);
  ++expected_;
  if (packet.is(wire::kLast)) ++msn_;
  OweAck(packet);
}

// On the leg, a status stands for the ACK.
void Responder::OweAck(const wire::Packet& packet) {
  if (packet.on_bulk_leg()) return;
  if (packet.ack_request || packet.is(wire::kLast)) syndrome_due_ = Aeth::kAck;
}

bool Responder::PlaceEarly(const wire::Packet& packet) {
  const int64_t ahead = wire::RestorePsn(packet.psn, expected_) - expected_;
  return !fault_ && ahead > 0 && reassembler_.PlaceEarly(packet, wire::WirePsn(expected_), ahead);
}

// Carries out a request that has a response of its own.
Failure<RequestFault> Responder::Execute(const wire::Packet& packet) {
  if (auto fault = reassembler_.Flush()) return fault;
  if (reassembler_.in_message()) {
    return RequestFault::Invalid(packet.psn, "the peer's opcodes are out of sequence");
  }
  if (qp_.attributes().max_dest_rd_atomic == 0 ||
      (resources_.full() && !resources_.front().answered)) {
    return RequestFault::Invalid(packet.psn,
                                 "the peer has more READs and atomics outstanding "
                                 "than max_dest_rd_atomic allows");
  }

  Resource resource{.opcode = packet.opcode,
                    .first = expected_,
                    .end = expected_ + 1,
                    .msn = msn_ + 1,
                    .start = expected_};
  if (auto fault = Dispatch(packet, resource)) return fault;

  resource.on_leg = packet.on_bulk_leg();
  VERBSD_ASSERT(resources_.empty() || resources_.back().end <= resource.first);
  resources_.push_back(resource);
  responding_ = true;
  expected_ = resource.end;
  msn_ = resource.msn;
  syndrome_due_.reset();  // The response acknowledges everything before it.
  return {};
}

Failure<RequestFault> Responder::Dispatch(const wire::Packet& packet, Resource& resource) {
  if (packet.opcode == Opcode::kReadRequest) return Read(packet, resource);
  if (packet.opcode == Opcode::kAtomicWrite) return AtomicWrite(packet);
  if (packet.opcode == Opcode::kFlush) return CheckFlush(packet);
  return Atomic(packet, resource);
}

Failure<RequestFault> Responder::Read(const wire::Packet& packet, Resource& resource) {
  if (packet.reth.dma_length > verbs::kMaxMessageSize) {
    return RequestFault::Invalid(packet.psn, "a READ is longer than the largest message");
  }
  if (auto fault = Authorize(packet, IBV_ACCESS_REMOTE_READ, packet.reth)) return fault;
  resource.source = packet.reth;
  resource.end = resource.first + qp_.PacketsFor(packet.reth.dma_length);
  qp_.Count(PortCounter::kRxReadRequests);
  return {};
}

Failure<RequestFault> Responder::Atomic(const wire::Packet& packet, Resource& resource) {
  const wire::AtomicEth& request = packet.atomic;
  if (request.virtual_address % kWordSize != 0) {
    return RequestFault::Invalid(packet.psn, "an atomic is not aligned to 8 bytes");
  }
  verbs::Location word;
  if (auto fault = Authorize(packet, IBV_ACCESS_REMOTE_ATOMIC,
                             {request.virtual_address, request.rkey, kWordSize}, &word)) {
    return fault;
  }
  verbs::AtomicOperation operation{.operand = request.swap_or_add};
  if (packet.opcode == Opcode::kCompareSwap) operation.compare = request.compare;
  resource.original_value = qp_.domain().memory.Update(word, operation);
  if (!resource.original_value) return RequestFault::Unmapped(packet.psn);
  qp_.Count(PortCounter::kRxAtomicRequests);
  return {};
}

Failure<RequestFault> Responder::AtomicWrite(const wire::Packet& packet) {
  if (packet.reth.virtual_address % kWordSize != 0 || packet.reth.dma_length != kWordSize ||
      packet.payload.size() != kWordSize) {
    return RequestFault::Invalid(packet.psn, "an atomic write is not one aligned 8-byte word");
  }
  verbs::Location word;
  if (auto fault = Authorize(packet, IBV_ACCESS_REMOTE_WRITE, packet.reth, &word)) return fault;
  qp_.domain().memory.Write(word, packet.payload, packet.psn, true);
  if (qp_.domain().memory.Flush().failed()) return RequestFault::Unmapped(packet.psn);
  qp_.Count(PortCounter::kRxAtomicRequests);
  return {};
}

// Earlier writes are in memory by now, which is all that global visibility asks. No region is
// persistent, so none has the right that a flush to persistence needs.
Failure<RequestFault> Responder::CheckFlush(const wire::Packet& packet) const {
  const uint8_t type = packet.feth.placement_type();
  const unsigned access = ((type & wire::Feth::kGlobalVisibility) ? verbs::kAccessFlushGlobal : 0) |
                          ((type & wire::Feth::kPersistence) ? verbs::kAccessFlushPersistent : 0);
  if (access == 0) return RequestFault::Invalid(packet.psn, "a FLUSH has no placement type");
  wire::Reth range = packet.reth;
  if (packet.feth.selectivity_level() == wire::Feth::kWholeRegion) range.dma_length = 1;
  return Authorize(packet, access, range);
}

Failure<RequestFault> Responder::Authorize(const wire::Packet& packet, unsigned access,
                                           const wire::Reth& range, verbs::Location* out) const {
  if ((qp_.attributes().qp_access_flags & access) != access) {
    return RequestFault::Invalid(packet.psn, "the QP's access flags do not allow the operation");
  }
  if (range.dma_length == 0) return {};  // An empty request needs no key (C9-88).
  const auto location = qp_.domain().keys.Remote(qp_.accessor(), range.rkey, range.virtual_address,
                                                 range.dma_length, access);
  if (!location) return RequestFault::BadKey(packet.psn);
  if (out != nullptr) *out = *location;
  return {};
}

// The NAK acknowledges all before it, so it names the first packet that is not in memory.
void Responder::FailRequest(RequestFault fault) {
  const auto earlier_fault = reassembler_.Flush();
  fault_ = earlier_fault ? *earlier_fault : fault;
  fault_->CountIn(qp_);
  expected_ = wire::RestorePsn(fault_->psn, expected_);
  syndrome_due_ = Aeth::Nak(fault_->code);
}

void Responder::Flush() {
  if (const auto fault = reassembler_.Flush()) FailRequest(*fault);
}

void Responder::EndReceiveBatch() {
  Flush();
  if (responding_) return qp_.owner().Wake();
  SendAcknowledgement();
}

// A stalled leg holds up only its own responses: the requester may be asking off the leg by now.
uint32_t Responder::Transmit(uint32_t budget) {
  if (!responding_) return 0;
  uint32_t sent = 0;
  bool skipped = false;
  for (Resource& resource : resources_) {
    while (resource.pending && resource.start < expected_) {
      if (sent == budget) return sent;
      bulk::Sender* leg = resource.on_leg ? leg_.sender() : nullptr;
      if (leg != nullptr && leg->stalled()) {
        skipped = true;
        break;
      }
      const uint32_t room = leg != nullptr ? std::min(budget - sent, leg->Room()) : budget - sent;
      if (room == 0) return sent;
      sent += Respond(resource, room, leg);
    }
  }
  responding_ = skipped;
  SendAcknowledgement();
  return sent;
}

uint32_t Responder::Respond(Resource& resource, uint32_t budget, bulk::Sender* leg) {
  const uint32_t total = qp_.PacketsFor(resource.source.dma_length);
  const uint32_t count = std::min(budget, total - resource.sent);
  const uint32_t sent = SendResponses(resource, resource.sent, count, leg);
  resource.sent += sent;
  resource.answered |= resource.sent == total;
  resource.pending = sent == count && resource.sent < total;
  // The network can repeat a request long after the application has let go of the memory.
  // If the requester still wants it, it will run out of retries.
  if (sent < count && !resource.answered) {
    const uint32_t psn = wire::WirePsn(resource.start + resource.sent);
    const bool allowed = Locate(resource, 0, resource.source.dma_length).has_value();
    FailRequest(allowed ? RequestFault::Unmapped(psn) : RequestFault::BadKey(psn));
  }
  return sent;
}

void Responder::Resend(const bulk::Sender::Run& lost) {
  const wire::Psn psn = wire::RestorePsn(lost.psn, expected_);
  const auto resource = std::ranges::upper_bound(resources_, psn, {}, &Resource::end);
  if (resource == resources_.end() || psn < resource->start) return;
  const auto index = static_cast<uint32_t>(psn - resource->start);
  const uint32_t total = qp_.PacketsFor(resource->source.dma_length);
  if (index >= total) return;
  SendResponses(*resource, index, std::min(lost.count, total - index), leg_.sender());
}

// Returns how many it sent: fewer than `count` if the data is out of reach.
uint32_t Responder::SendResponses(const Resource& resource, uint32_t index, uint32_t count,
                                  bulk::Sender* leg) {
  VERBSD_ASSERT(count > 0 && resource.start + index + count <= resource.end);
  const uint32_t mtu = qp_.mtu();
  const uint32_t length = resource.source.dma_length;
  const uint32_t span = std::min(count * mtu, length - index * mtu);
  const auto from = Locate(resource, index * mtu, span);
  if (!from && span > 0) return 0;
  verbs::Gather data(qp_.domain(), from.value_or(verbs::Location{}), span);

  wire::Packet packet = qp_.NewPacket(Opcode::kAtomicAcknowledge, resource.start);
  packet.aeth.msn = resource.msn;
  packet.original_value = resource.original_value.value_or(0);
  for (uint32_t sent = 0; sent < count; ++sent, ++index) {
    const uint32_t size = std::min(mtu, length - index * mtu);
    const bool last = index * mtu + size == length;
    if (!resource.original_value) packet.opcode = kReadResponse.At(index == 0, last);
    packet.psn = wire::WirePsn(resource.start + index);
    if (leg != nullptr) {
      packet.ack_request = last && &resource == &resources_.back();
      leg->Label(packet);
    }
    if (!qp_.port().Send(qp_.path(), packet, size, [&](auto out) { return data.CopyTo(out); })) {
      return sent;
    }
  }
  return count;
}

std::optional<verbs::Location> Responder::Locate(const Resource& resource, uint32_t offset,
                                                 uint32_t length) const {
  return qp_.domain().keys.Remote(qp_.accessor(), resource.source.rkey,
                                  resource.source.virtual_address + offset, length,
                                  IBV_ACCESS_REMOTE_READ);
}

wire::Packet Responder::Acknowledgement(uint8_t syndrome) const {
  wire::Packet packet =
      qp_.NewPacket(Opcode::kAcknowledge, syndrome == Aeth::kAck ? expected_ - 1 : expected_);
  packet.aeth = {syndrome, msn_};
  return packet;
}

std::optional<wire::Packet> Responder::LastAck() const {
  if (msn_ == 0) return std::nullopt;
  return Acknowledgement(Aeth::kAck);
}

void Responder::SendAcknowledgement() {
  if (!syndrome_due_) return;
  VERBSD_ASSERT(!fault_ || syndrome_due_ == Aeth::Nak(fault_->code));
  qp_.port().Send(qp_.path(), Acknowledgement(*syndrome_due_));
  syndrome_due_.reset();
  if (!fault_) return;

  // The application hears through the receive that was in use, or else an event (9.9.3).
  const RequestFault fault = *fault_;
  const bool by_event = !qp_.holds_receive();
  qp_.owner().OnFailure(fault.receive_status, fault.why);
  qp_.Fail(fault.receive_status);
  if (by_event) qp_.owner().OnEvent(EventFor(fault.code));
}

}  // namespace verbsd::roce
