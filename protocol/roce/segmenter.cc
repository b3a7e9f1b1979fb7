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

uint32_t SendPart(QueuePair& qp, PacketWriter& writer, const MessagePart& part,
                  wire::Packet& packet, verbs::Gather& data, const Allowance& allowance) {
  const uint32_t mtu = qp.mtu();
  const auto fill = [&](MutableBytes out) {
    if (!data.CopyTo(out)) return false;
    if (part.digests != nullptr) part.digests->Append(out);
    return true;
  };
  for (uint32_t sent = 0; sent < part.count;) {
    const uint32_t offset = (part.index + sent) * mtu;
    const uint32_t size = std::min(mtu, part.length - offset);
    const bool last = offset + size == part.length;
    packet.opcode = part.family.At(offset == 0, last);
    packet.solicited = last && part.solicited;
    packet.ack_request = part.ends_with_ack_request && sent + 1 == part.count;

    // The part's last packet may differ from the Middles before it, so it joins no train.
    const uint32_t count =
        allowance.Label(packet, size, offset == 0 ? 1 : std::max(part.count - sent - 1, 1U));
    const uint32_t built =
        count == 1 ? writer.Send(packet, size, fill) : writer.SendTrain(packet, count, size, fill);
    sent += built;
    if (built != count) {
      allowance.TakeBack(count - built);
      return sent;
    }
    packet.psn = (packet.psn + count) & wire::kPsnMask;
  }
  return part.count;
}

size_t SizeAsOnePacket(const verbs::SendRequest& request) {
  return wire::PacketSize({.opcode = FamilyOf(request.operation).only}, request.length);
}

uint32_t SendSegments(QueuePair& qp, PacketWriter& writer, verbs::SendRequest& request,
                      uint32_t index, uint32_t count, wire::Psn psn, const Allowance& allowance) {
  const MessagePart part{
      .family = FamilyOf(request.operation),
      .length = request.length,
      .index = index,
      .count = count,
      .solicited =
          (request.flags & IBV_SEND_SOLICITED) && request.operation != verbs::Operation::kWrite,
      // A burst ends with AckReq (IBTA 9.7.5.1.6), because the window may now be full.
      .ends_with_ack_request = qp.is_reliable()};
  const uint32_t offset = index * qp.mtu();
  verbs::Gather data(qp.domain(), request, offset,
                     std::min(count * qp.mtu(), request.length - offset));

  // The opcode picks which of these headers each packet carries.
  wire::Packet packet = qp.NewPacket(part.family.first, psn);
  packet.xrceth.srq = request.remote.srq;
  packet.reth = {request.remote.address, request.remote.rkey, request.length};
  packet.immediate = request.immediate_or_key;
  packet.invalidate_rkey = request.key_to_invalidate();

  const uint32_t sent = SendPart(qp, writer, part, packet, data, allowance);
  if (sent != count && !qp.is_stalled()) {
    qp.Reject(request, IBV_WC_LOC_PROT_ERR, verbs::kBadGatherList);
  }
  return sent;
}

}  // namespace verbsd::roce
