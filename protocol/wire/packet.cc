#include "protocol/wire/packet.h"

#include <algorithm>

#include <boost/endian/conversion.hpp>

#include "protocol/wire/icrc.h"

namespace verbsd::wire {
namespace {

constexpr unsigned kServiceShift = 5;
constexpr uint8_t kOpcodeMask = 0x1f;
constexpr uint16_t kPartitionMask = 0x7fff;

// Visits the extended headers that a packet has, in wire order.
constexpr void ForEachHeader(auto& packet, auto visit) {
  const unsigned traits = TraitsOf(packet.opcode);
  if (packet.service == Service::kBulk) visit(packet.beth);
  if (traits & kHasSeth) visit(packet.seth);
  if (packet.service == Service::kUd) visit(packet.deth);
  if (packet.has_xrceth()) visit(packet.xrceth);
  if (traits & kHasFeth) visit(packet.feth);
  if (traits & kHasReth) visit(packet.reth);
  if (traits & kHasAtomicEth) visit(packet.atomic);
  if (traits & kHasAeth) visit(packet.aeth);
  if (traits & kHasAtomicAckEth) visit(packet.original_value);
  if (traits & kHasImmediate) visit(packet.immediate);
  if (traits & kHasIeth) visit(packet.invalidate_rkey);
}

constexpr uint8_t BthOpcode(const Packet& packet) {
  return static_cast<uint8_t>(static_cast<uint8_t>(packet.service) << kServiceShift |
                              static_cast<uint8_t>(packet.opcode));
}

// The size of the extended headers for each BTH opcode.
constexpr auto kHeaderSizes = [] {
  std::array<uint8_t, 256> sizes{};
  for (unsigned code = 0; code < sizes.size(); ++code) {
    const Packet packet{.service = static_cast<Service>(code >> kServiceShift),
                        .opcode = static_cast<Opcode>(code & kOpcodeMask)};
    ForEachHeader(packet, [&](const auto& header) { sizes[code] += sizeof header; });
  }
  return sizes;
}();

size_t ExtendedHeaderSize(const Packet& packet) {
  return kHeaderSizes[BthOpcode(packet)] + size_t{4} * packet.filler;
}

size_t PadCount(size_t payload_size) { return -payload_size & 3; }

// Readdresses an offer to the QP that it names, so that it is delivered like any other packet.
void UnwrapBulkOffer(Packet& packet) {
  if (packet.service != Service::kUd || packet.deth.qkey != kGeneralServicesQkey ||
      packet.payload.size() != sizeof(Mad)) {
    return;
  }
  Bytes payload = packet.payload;
  const std::optional<BulkOffer> offer = BulkOffer::In(Take<Mad>(payload));
  if (!offer) return;
  packet.service = Service::kBulk;
  packet.opcode = Opcode::kBulkOffer;
  packet.destination_qp = offer->destination_qp;
  packet.payload = packet.payload.subspan(offsetof(Mad, data), sizeof(BulkOffer));
}

// The PSN and the BSN are each the low 24 bits of a word, which starts at one of these offsets.
constexpr size_t kPsnWord = offsetof(Bth, ack_flags);
constexpr size_t kBsnWord = sizeof(Bth);

bool HasBeth(Bytes udp_payload) {
  return static_cast<Service>(udp_payload[0] >> kServiceShift) == Service::kBulk;
}

bool HasXrceth(Bytes udp_payload) {
  return static_cast<Service>(udp_payload[0] >> kServiceShift) == Service::kXrc &&
         !(TraitsOf(static_cast<Opcode>(udp_payload[0] & kOpcodeMask)) & kResponse);
}

uint32_t AdvancedWord(Bytes udp_payload, size_t offset, uint32_t distance) {
  const uint32_t word = boost::endian::load_big_u32(&udp_payload[offset]);
  return (word & ~kPsnMask) | ((word + distance) & kPsnMask);
}

}  // namespace

Packet Packet::Single(uint32_t index) const {
  Packet single = *this;
  single.followers = {};
  single.psn = (psn + index) & kPsnMask;
  single.beth.bsn = beth.bsn + index;
  if (index != 0) single.payload = followers[index - 1];
  return single;
}

bool FollowsInTrain(Bytes leader, Bytes next, uint32_t distance) {
  const auto follows = [&](size_t word) {
    return AdvancedWord(leader, word, distance) == AdvancedWord(next, word, 0);
  };
  if (std::memcmp(leader.data(), next.data(), kPsnWord) != 0 || !follows(kPsnWord)) return false;
  if (HasBeth(leader)) return follows(kBsnWord);
  return !HasXrceth(leader) ||
         std::memcmp(&leader[sizeof(Bth)], &next[sizeof(Bth)], sizeof(Xrceth)) == 0;
}

void AdvanceInTrain(MutableBytes udp_payload, uint32_t distance) {
  const auto advance = [&](size_t word) {
    boost::endian::store_big_u32(&udp_payload[word], AdvancedWord(udp_payload, word, distance));
  };
  advance(kPsnWord);
  if (HasBeth(udp_payload)) advance(kBsnWord);
}

Drop ParsePacket(Bytes in, Packet& out) {
  if (in.size() < sizeof(Bth) + kIcrcSize) return PortCounter::kDropTruncated;
  in = in.first(in.size() - kIcrcSize);
  const auto bth = Take<Bth>(in);
  if ((bth.flags & Bth::kVersionMask) != 0) return PortCounter::kDropBadVersion;

  out.service = static_cast<Service>(bth.opcode >> kServiceShift);
  out.opcode = static_cast<Opcode>(bth.opcode & kOpcodeMask);
  if (!Carries(out.service, out.opcode)) return PortCounter::kDropBadOpcode;
  if ((bth.pkey & kPartitionMask) != kPartitionMask) return PortCounter::kDropBadPkey;
  out.solicited = (bth.flags & Bth::kSolicited) != 0;
  out.ack_request = (bth.ack_flags & Bth::kAckRequest) != 0;
  out.destination_qp = bth.destination_qp;
  out.psn = bth.psn;
  out.filler = out.on_bulk_leg() ? bth.ack_flags & Bth::kFillerMask : 0;

  if (in.size() < ExtendedHeaderSize(out) + bth.pad_count()) return PortCounter::kDropTruncated;
  ForEachHeader(out, [&]<typename Header>(Header& header) { header = Take<Header>(in); });
  in = in.subspan(size_t{4} * out.filler);
  if (in.size() % 4 != 0 || in.size() > (out.is(kHasPayload) ? kMaxMtu : 0)) {
    return PortCounter::kDropBadLength;
  }
  out.payload = in.first(in.size() - bth.pad_count());
  out.followers = {};
  if (out.destination_qp == kGeneralServicesQp) UnwrapBulkOffer(out);
  return {};
}

size_t PacketSize(const Packet& packet, size_t payload_size) {
  return sizeof(Bth) + ExtendedHeaderSize(packet) + payload_size + PadCount(payload_size) +
         kIcrcSize;
}

MutableBytes EmitPacket(const Packet& packet, size_t payload_size, MutableBytes out) {
  const size_t pad = PadCount(payload_size);
  // With no alternate path, a QP is always in the migrated state. A CNP has no such bit (A17.9.3).
  const bool is_cnp = packet.service == Service::kCnp;
  Put(out, Bth{.opcode = BthOpcode(packet),
               .flags = static_cast<uint8_t>((packet.solicited ? Bth::kSolicited : 0) |
                                             (is_cnp ? 0 : Bth::kMigrated) | pad << Bth::kPadShift),
               .pkey = kDefaultPkey,
               .congestion = is_cnp ? Bth::kBecn : uint8_t{0},
               .destination_qp = packet.destination_qp,
               .ack_flags = static_cast<uint8_t>((packet.ack_request ? Bth::kAckRequest : 0) |
                                                 packet.filler),
               .psn = packet.psn});
  ForEachHeader(packet, [&](const auto& header) { Put(out, header); });
  for (uint8_t word = 0; word < packet.filler; ++word) Put(out, uint32_t{0});
  // The payload overwrites the part of its last word that is not padding.
  if (pad != 0) std::memset(&out[payload_size + pad - 4], 0, 4);
  return out.first(payload_size);
}

}  // namespace verbsd::wire
