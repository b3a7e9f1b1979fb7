#include "protocol/roce/segmenter.h"

#include <algorithm>

namespace verbsd::roce {
namespace {

// A message is one Only packet, or First, any Middles and Last (IBTA 9.7.3.3).
wire::OpcodeFamily FamilyOf(verbs::Operation operation) {
  using enum wire::Opcode;
  switch (operation) {
    case verbs::Operation::kWrite:
      return {kWriteFirst, kWriteMiddle, kWriteLast, kWriteOnly};
    case verbs::Operation::kWriteWithImmediate:
      return {kWriteFirst, kWriteMiddle, kWriteLastWithImmediate, kWriteOnlyWithImmediate};
    case verbs::Operation::kSendWithImmediate:
      return {kSendFirst, kSendMiddle, kSendLastWithImmediate, kSendOnlyWithImmediate};
    case verbs::Operation::kSendWithInvalidate:
      return {kSendFirst, kSendMiddle, kSendLastWithInvalidate, kSendOnlyWithInvalidate};
    default:
      return {kSendFirst, kSendMiddle, kSendLast, kSendOnly};
  }
}

}  // namespace

uint32_t SendSegments(QueuePair& qp, verbs::SendRequest& request, uint32_t index, uint32_t count,
                      wire::Psn psn, bulk::Sender* leg) {
  const wire::OpcodeFamily family = FamilyOf(request.operation);
  const bool solicits =
      (request.flags & IBV_SEND_SOLICITED) && request.operation != verbs::Operation::kWrite;
  const uint32_t mtu = qp.mtu();
  uint32_t offset = index * mtu;
  verbs::Gather data(qp.domain(), request, offset, std::min(count * mtu, request.length - offset));

  // The opcode picks which of these headers each packet carries.
  wire::Packet packet = qp.NewPacket(family.first, psn);
  packet.reth = {request.remote.address, request.remote.rkey, request.length};
  packet.immediate = request.immediate_or_key;
  packet.invalidate_rkey = request.key_to_invalidate();

  PacketWriter writer = qp.port().Open(qp.path(), packet.service, std::min(mtu, request.length));
  for (uint32_t sent = 0; sent < count; ++sent) {
    const uint32_t size = std::min(mtu, request.length - offset);
    const bool last = offset + size == request.length;
    packet.opcode = family.At(offset == 0, last);
    packet.psn = wire::WirePsn(psn + sent);
    packet.solicited = last && solicits;
    // A burst ends with AckReq (IBTA 9.7.5.1.6), because the window may now be full.
    packet.ack_request = qp.type() == IBV_QPT_RC && sent + 1 == count;
    if (leg != nullptr) leg->Encapsulate(packet, size);
    if (!writer.Send(packet, size, [&](auto out) { return data.CopyTo(out); })) {
      qp.Reject(request, IBV_WC_LOC_PROT_ERR, verbs::kBadGatherList);
      return sent;
    }
    offset += size;
  }
  return count;
}

}  // namespace verbsd::roce
