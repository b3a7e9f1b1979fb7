#include "protocol/roce/responder.h"

#include <algorithm>

#include "protocol/assert.h"
#include "protocol/roce/segmenter.h"

namespace verbsd::roce {
namespace {

using wire::Aeth;
using wire::NakCode;
using wire::Opcode;

constexpr wire::OpcodeFamily kReadResponse{Opcode::kReadResponseFirst, Opcode::kReadResponseMiddle,
                                           Opcode::kReadResponseLast, Opcode::kReadResponseOnly};
constexpr wire::OpcodeFamily kAtomicResponse{.only = Opcode::kAtomicAcknowledge};

// Departure from IBTA 9.7.4.1: a QP accepts this many READs and atomics even if max_dest_rd_atomic
// is lower. Programs set it too low, unnoticed on hardware, which answers each request before the
// next arrives. verbsd receives a burst at a time.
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

void Responder::ResizeResources() {
  resources_.rset_capacity(std::max<size_t>(qp_.attributes().max_dest_rd_atomic, kMinResources));
}

void Responder::Stop() {
  // A write that fails now belongs to a request that will never be acknowledged.
  if (const auto fault = reassembler_.Flush()) expected_ = wire::RestorePsn(fault->psn, expected_);
  reassembler_.AbandonMessage();
  resources_.clear();
  responding_ = nak_outstanding_ = false;
  pending_syndrome_.reset();
  fault_.reset();
}

// Compares the PSN with the ePSN: a request is new, duplicate or out of sequence (IBTA 9.7.4.1.2).
[[gnu::flatten]] void Responder::OnRequest(const wire::Packet& packet) {
  if (fault_) return qp_.CountDrop(PortCounter::kDropQpState);
  const wire::Psn psn = wire::RestorePsn(packet.psn, expected_);
  if (psn < expected_) return OnDuplicate(psn, packet);
  if (psn > expected_) {
    qp_.CountDrop(PortCounter::kOutOfSequence);
    if (!nak_outstanding_) pending_syndrome_ = Aeth::Nak(NakCode::kSequenceError);
    nak_outstanding_ = true;
    return;
  }

  // An unsent NAK is now obsolete, but the requests that it would acknowledge still need an ACK.
  if (std::exchange(nak_outstanding_, false) && pending_syndrome_) pending_syndrome_ = Aeth::kAck;
  if (packet.service == wire::Service::kXrc) {
    if (const auto fault = EnterSrq(packet)) return FailRequest(*fault);
  }
  if (packet.is(wire::kSend | wire::kWrite)) return OnSendOrWrite(packet);
  if (const auto fault = OnReadOrAtomic(packet)) FailRequest(*fault);
}

[[gnu::noinline]] Failure<RequestFault> Responder::EnterSrq(const wire::Packet& packet) {
  if (reassembler_.in_message() && packet.xrceth.srq != srq_) {
    return RequestFault::Invalid(packet.psn, "the packets of one message name different SRQs");
  }
  srq_ = packet.xrceth.srq;
  const verbs::XrcSrq* srq = qp_.EnterSrq(srq_);
  if (srq == nullptr) {
    return RequestFault::Invalid(
        packet.psn, "the peer names an SRQ that is not in the XRC domain, or is on another worker");
  }
  qp_.ReceiveFrom(*srq);
  return {};
}

// Only a duplicate READ is executed again. An atomic gets its saved result, a SEND or WRITE gets an
// ACK, and an invalid duplicate is dropped silently (IBTA 9.7.5.1.4).
void Responder::OnDuplicate(wire::Psn psn, const wire::Packet& packet) {
  qp_.Count(PortCounter::kDuplicateRequest);
  if (packet.is(wire::kSend | wire::kWrite)) {
    if (!pending_syndrome_) ScheduleAck(packet);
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
    path_.OnResponsesLost(psn);
    resource->start = psn;
    resource->source = packet.reth;
  }
  resource->sent = 0;
  resource->digests.Clear();
  if (const bulk::Sender* leg = path_.leg().sender()) resource->first_bsn = leg->next();
  resource->on_leg = packet.on_bulk_leg();
  resource->pending = responding_ = true;
}

void Responder::OnSendOrWrite(const wire::Packet& packet) {
  if (!reassembler_.ClaimReceiveFor(packet)) {
    pending_syndrome_ = Aeth::RnrNak(qp_.attributes().min_rnr_timer);
    nak_outstanding_ = true;
    return;
  }
  if (const auto fault = reassembler_.Place(packet)) return FailRequest(*fault);
  expected_ += packet.count();
  if (packet.is(wire::kLast)) ++msn_;
  ScheduleAck(packet);
}

// AckReq demands an ACK (IBTA 9.7.5.1.6). On the bulk leg, a status replaces it.
// Departure from IBTA 9.7.5.1.4: to save ACKs, a duplicate also needs AckReq or must end a message.
void Responder::ScheduleAck(const wire::Packet& packet) {
  if (packet.on_bulk_leg()) return;
  if (packet.ack_request || packet.is(wire::kLast)) pending_syndrome_ = Aeth::kAck;
}

bool Responder::PlaceOutOfOrder(const wire::Packet& packet) {
  const int64_t ahead = wire::RestorePsn(packet.psn, expected_) - expected_;
  return !fault_ && ahead > 0 &&
         reassembler_.PlaceOutOfOrder(packet, wire::WirePsn(expected_), ahead);
}

// Handles a request that needs an explicit response (IBTA 9.7.2), which includes FLUSH.
Failure<RequestFault> Responder::OnReadOrAtomic(const wire::Packet& packet) {
  if (auto fault = reassembler_.Flush()) return fault;
  if (reassembler_.in_message()) {
    return RequestFault::Invalid(packet.psn, "the peer's opcodes are out of sequence");
  }
  if (qp_.attributes().max_dest_rd_atomic == 0 ||
      (resources_.full() && !resources_.front().fully_sent)) {
    return RequestFault::Invalid(packet.psn,
                                 "the peer has more READs and atomics outstanding "
                                 "than max_dest_rd_atomic allows");
  }

  Resource resource{.opcode = packet.opcode,
                    .first = expected_,
                    .end = expected_ + 1,
                    .msn = msn_ + 1,
                    .srq = srq_,
                    .start = expected_};
  if (auto fault = Execute(packet, resource)) return fault;
  // An atomic that has stalled was not executed, so it is still the next request.
  if (packet.is_atomic_request() && !resource.original_value) return {};

  resource.on_leg = packet.on_bulk_leg();
  VERBSD_ASSERT(resources_.empty() || resources_.back().end <= resource.first);
  responding_ = true;
  expected_ = resource.end;
  msn_ = resource.msn;
  resources_.push_back(std::move(resource));
  pending_syndrome_.reset();  // The response acknowledges everything before it.
  return {};
}

Failure<RequestFault> Responder::Execute(const wire::Packet& packet, Resource& resource) {
  if (packet.opcode == Opcode::kReadRequest) return AcceptRead(packet, resource);
  if (packet.opcode == Opcode::kAtomicWrite) return ExecuteAtomicWrite(packet);
  if (packet.opcode == Opcode::kFlush) return CheckFlush(packet);
  return ExecuteAtomic(packet, resource);
}

Failure<RequestFault> Responder::AcceptRead(const wire::Packet& packet, Resource& resource) {
  if (packet.reth.dma_length > verbs::kMaxMessageSize) {
    return RequestFault::Invalid(packet.psn, "a READ is longer than the largest message");
  }
  if (auto fault = CheckAccess(packet, IBV_ACCESS_REMOTE_READ, packet.reth)) return fault;
  resource.source = packet.reth;
  resource.end = resource.first + qp_.PacketsFor(packet.reth.dma_length);
  qp_.Count(PortCounter::kRxReadRequests);
  return {};
}

Failure<RequestFault> Responder::ExecuteAtomic(const wire::Packet& packet, Resource& resource) {
  const wire::AtomicEth& request = packet.atomic;
  if (request.virtual_address % kWordSize != 0) {
    return RequestFault::Invalid(packet.psn, "an atomic is not aligned to 8 bytes");
  }
  verbs::Location word;
  if (auto fault = CheckAccess(packet, IBV_ACCESS_REMOTE_ATOMIC,
                               {request.virtual_address, request.rkey, kWordSize}, &word)) {
    return fault;
  }
  verbs::AtomicOperation operation{.operand = request.swap_or_add};
  if (packet.opcode == Opcode::kCompareSwap) operation.compare = request.compare;
  resource.original_value = qp_.domain().memory.Update(word, operation);
  if (!resource.original_value) {
    return qp_.is_stalled() ? Failure<RequestFault>() : RequestFault::Unmapped(packet.psn);
  }
  qp_.Count(PortCounter::kRxAtomicRequests);
  return {};
}

Failure<RequestFault> Responder::ExecuteAtomicWrite(const wire::Packet& packet) {
  if (packet.reth.virtual_address % kWordSize != 0 || packet.reth.dma_length != kWordSize ||
      packet.payload.size() != kWordSize) {
    return RequestFault::Invalid(packet.psn, "an atomic write is not one aligned 8-byte word");
  }
  verbs::Location word;
  if (auto fault = CheckAccess(packet, IBV_ACCESS_REMOTE_WRITE, packet.reth, &word)) return fault;
  qp_.domain().memory.Write(word, {packet.payload}, {packet.psn, true});
  if (qp_.domain().memory.Flush().failed()) return RequestFault::Unmapped(packet.psn);
  qp_.Count(PortCounter::kRxAtomicRequests);
  return {};
}

// Earlier writes are already in memory, which satisfies global visibility. No MR is persistent, so
// none has the access right that a FLUSH to persistence needs.
Failure<RequestFault> Responder::CheckFlush(const wire::Packet& packet) const {
  const uint8_t type = packet.feth.placement_type();
  const unsigned access = ((type & wire::Feth::kGlobalVisibility) ? verbs::kAccessFlushGlobal : 0) |
                          ((type & wire::Feth::kPersistence) ? verbs::kAccessFlushPersistent : 0);
  if (access == 0) return RequestFault::Invalid(packet.psn, "a FLUSH has no placement type");
  wire::Reth range = packet.reth;
  if (packet.feth.selectivity_level() == wire::Feth::kWholeRegion) range.dma_length = 1;
  return CheckAccess(packet, access, range);
}

Failure<RequestFault> Responder::CheckAccess(const wire::Packet& packet, unsigned access,
                                             const wire::Reth& range, verbs::Location* out) const {
  if ((qp_.attributes().qp_access_flags & access) != access) {
    return RequestFault::Invalid(packet.psn, "the QP's access flags do not allow the operation");
  }
  if (range.dma_length == 0) return {};  // A zero length needs no R_Key (IBTA C9-88).
  const auto location = qp_.domain().keys.Remote(qp_.accessor(), range.rkey, range.virtual_address,
                                                 range.dma_length, access);
  if (!location) return RequestFault::BadKey(packet.psn);
  if (out != nullptr) *out = *location;
  return {};
}

// A NAK acknowledges all earlier PSNs (IBTA 9.7.4.1), so it names the first packet not in memory.
[[gnu::noinline]] void Responder::FailRequest(RequestFault fault) {
  const auto earlier_fault = reassembler_.Flush();
  fault_ = earlier_fault ? *earlier_fault : fault;
  fault_->CountIn(qp_);
  expected_ = wire::RestorePsn(fault_->psn, expected_);
  pending_syndrome_ = Aeth::Nak(fault_->code);
}

void Responder::Flush() {
  if (const auto fault = reassembler_.Flush()) FailRequest(*fault);
}

void Responder::EndReceiveBatch() {
  Flush();
  if (responding_) return qp_.owner().Wake();
  SendAcknowledgement();
}

// A suspended leg delays only its own responses, since the requester may have retried off the leg.
uint32_t Responder::Transmit(uint32_t budget) {
  if (!responding_) return 0;
  uint32_t sent = 0;
  bool skipped = false;
  size_t answered = 0;
  for (Resource& resource : resources_) {
    const uint32_t sent_before = sent;
    while (resource.pending && resource.start < expected_) {
      if (sent == budget || qp_.is_stalled()) return sent;
      const Allowance allowance = path_.AllowResponses(
          resource.on_leg, qp_.PacketsFor(resource.source.dma_length) - resource.sent,
          budget - sent);
      if (allowance.packets == 0) {
        if (!path_.leg_is_suspended()) return sent;
        skipped = true;
        break;
      }
      // While the peer places half of its responses and asks again, the other half is being sent.
      if (answered == resources_.capacity() / 2) {
        qp_.owner().Wake();
        return sent;
      }
      sent += Respond(resource, allowance);
    }
    answered += sent != sent_before;
  }
  responding_ = skipped;
  SendAcknowledgement();
  return sent;
}

uint32_t Responder::Respond(Resource& resource, const Allowance& allowance) {
  const uint32_t total = qp_.PacketsFor(resource.source.dma_length);
  const uint32_t count = std::min(allowance.packets, total - resource.sent);
  // Retransmit needs digests, but those of a long response are worth their cost only under loss.
  const bool digested = allowance.leg != nullptr && resource.digests.size() == resource.sent &&
                        (total == 1 || path_.has_lately_lost_packets());
  std::optional<verbs::Gather> data = SourceOf(resource, resource.sent, count);
  const uint32_t sent = data ? SendResponses(resource, resource.sent, count, *data, allowance,
                                             digested ? &resource.digests : nullptr)
                             : 0;
  resource.sent += sent;
  resource.fully_sent |= resource.sent == total;
  if (sent < count && qp_.is_stalled()) return sent;
  resource.pending = sent == count && resource.sent < total;
  // A duplicate can arrive after its MR is gone, so its failure gets no NAK (IBTA C9-115). A
  // requester that still needs the data runs out of retries.
  if (sent < count && !resource.fully_sent) {
    const uint32_t psn = wire::WirePsn(resource.start + resource.sent);
    const bool allowed = TranslateSource(resource, 0, resource.source.dma_length).has_value();
    FailRequest(allowed ? RequestFault::Unmapped(psn) : RequestFault::BadKey(psn));
  }
  return sent;
}

// READs are executed in order (IBTA 10.8.3.3), so none may return newer data than a later one has.
// Once a later READ has been answered, a response is repeated only if its data is known to be
// unchanged. If not, the leg abandons it, and go-back-N executes both READs again.
void Responder::Retransmit(const bulk::Sender::LostRange& lost, const Allowance& allowance) {
  const wire::Psn psn = wire::RestorePsn(lost.psn, expected_);
  const auto resource = std::ranges::upper_bound(resources_, psn, {}, &Resource::end);
  if (resource == resources_.end() || psn < resource->start || lost.bsn < resource->first_bsn)
    return;
  const auto index = static_cast<uint32_t>(psn - resource->start);
  const uint32_t total = qp_.PacketsFor(resource->source.dma_length);
  if (index >= total) return;
  const bool overtaken = resource->opcode == Opcode::kReadRequest &&
                         std::any_of(resource + 1, resources_.end(), [](const Resource& later) {
                           return later.sent > 0 || later.fully_sent;
                         });
  const uint32_t count = overtaken ? 1 : std::min(lost.count, total - index);
  std::optional<verbs::Gather> data = SourceOf(*resource, index, count);
  if (!data) return;
  if (!overtaken) return void(SendResponses(*resource, index, count, *data, allowance));

  std::array<uint8_t, wire::kMaxMtu> buffer;
  const MutableBytes payload = MutableBytes(buffer).first(
      std::min(qp_.mtu(), resource->source.dma_length - index * qp_.mtu()));
  if (index < resource->digests.size() && data->CopyTo(payload) &&
      resource->digests.Match(index, payload)) {
    verbs::Gather unchanged(qp_.domain(), payload);
    SendResponses(*resource, index, 1, unchanged, allowance);
  }
}

// Returns the data of some of a resource's response packets, or nothing for a bad R_Key.
std::optional<verbs::Gather> Responder::SourceOf(const Resource& resource, uint32_t index,
                                                 uint32_t count) const {
  const uint32_t offset = index * qp_.mtu();
  const uint32_t length = std::min(count * qp_.mtu(), resource.source.dma_length - offset);
  const auto from = TranslateSource(resource, offset, length);
  if (!from && length > 0) return std::nullopt;
  return verbs::Gather(qp_.domain(), from.value_or(verbs::Location{}), length);
}

// Returns the packets sent, which are fewer than `count` after a memory fault.
uint32_t Responder::SendResponses(const Resource& resource, uint32_t index, uint32_t count,
                                  verbs::Gather& data, const Allowance& allowance,
                                  bulk::Digests* digests) {
  VERBSD_ASSERT(count > 0 && resource.start + index + count <= resource.end);
  const uint32_t length = resource.source.dma_length;
  const bool is_last = index + count == qp_.PacketsFor(length) && &resource == &resources_.back();
  const MessagePart part{.family = resource.original_value ? kAtomicResponse : kReadResponse,
                         .length = length,
                         .index = index,
                         .count = count,
                         .ends_with_ack_request = is_last && allowance.leg != nullptr,
                         .digests = digests};
  wire::Packet packet = qp_.NewPacket(part.family.first, resource.start + index);
  packet.aeth.msn = resource.msn;
  packet.original_value = resource.original_value.value_or(0);
  PacketWriter writer = qp_.OpenFlow();
  return SendPart(qp_, writer, part, packet, data, allowance);
}

std::optional<verbs::Location> Responder::TranslateSource(const Resource& resource, uint32_t offset,
                                                          uint32_t length) const {
  // Later requests may have been for other SRQs.
  if (qp_.type() == IBV_QPT_XRC_RECV && qp_.EnterSrq(resource.srq) == nullptr) return std::nullopt;
  return qp_.domain().keys.Remote(qp_.accessor(), resource.source.rkey,
                                  resource.source.virtual_address + offset, length,
                                  IBV_ACCESS_REMOTE_READ);
}

// An ACK has the last executed PSN (IBTA C9-95), and a NAK the ePSN (IBTA C9-111).
// Departure from IBTA 9.7.7.2: the credit count is always "invalid", since RNR NAKs suffice.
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
  if (!pending_syndrome_) return;
  VERBSD_ASSERT(!fault_ || pending_syndrome_ == Aeth::Nak(fault_->code));
  qp_.OpenFlow().Send(Acknowledgement(*pending_syndrome_));
  pending_syndrome_.reset();
  if (!fault_) return;

  // The receive in use reports the error, or else an asynchronous event does (IBTA 9.9.3).
  const RequestFault fault = *fault_;
  const bool by_event = !qp_.holds_receive();
  qp_.owner().OnFailure(fault.receive_status, fault.why);
  qp_.Fail(fault.receive_status);
  if (by_event) qp_.owner().OnEvent(EventFor(fault.code));
}

}  // namespace verbsd::roce
