#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/bytes.h"
#include "protocol/counters.h"
#include "protocol/wire/bth.h"
#include "protocol/wire/bulk_headers.h"
#include "protocol/wire/extended_headers.h"
#include "protocol/wire/opcode.h"

namespace verbsd::wire {

inline constexpr size_t kMaxMtu = 4096;

// The most that a packet adds to its payload: IPv6, UDP, BTH, RETH, immediate data and ICRC.
inline constexpr size_t kMaxOverhead = 40 + 8 + 12 + 16 + 4 + 4;
// Only an XRC WRITE Only with Immediate, over IPv6, can add more.
inline constexpr size_t kMaxXrcOverhead = kMaxOverhead + sizeof(Xrceth);

// One transport packet, from the BTH to the payload. The opcode says which headers are present.
//
// It may stand for a train: consecutive Middle packets whose headers differ only in their sequence
// numbers. Most packets of a long message come in trains, and are built and executed together.
struct Packet {
  Service service = Service::kRc;
  Opcode opcode = Opcode::kAcknowledge;
  bool solicited = false;
  bool ack_request = false;
  bool placed = false;  // Not a wire field: the payload came out of order and is already placed.
  uint8_t filler = 0;   // The words of zeros before the payload. Only the bulk leg has any.
  QpNumber destination_qp{};
  uint32_t psn = 0;  // The 24 bits on the wire: see RestorePsn.

  Beth beth;
  Seth seth;
  Deth deth;
  Xrceth xrceth;
  Feth feth;
  Reth reth;
  AtomicEth atomic;
  Aeth aeth;
  Be64 original_value;          // AtomicAckETH
  uint32_t immediate = 0;       // ImmDt, in network order here as in the verbs
  BeMemoryKey invalidate_rkey;  // IETH

  Bytes payload;  // Set by ParsePacket. A sender writes its payload where EmitPacket says.
  std::span<const Bytes> followers;  // The payloads of a train's other packets.

  uint32_t count() const { return 1 + static_cast<uint32_t>(followers.size()); }
  Pieces payloads() const { return {payload, followers}; }
  // Returns one of a train's packets on its own.
  Packet Single(uint32_t index) const;
  bool can_lead_train() const {
    return is(kHasPayload) && !is(kOnly | kBulkControl) && !ack_request;
  }
  bool is_atomic_request() const {
    return opcode == Opcode::kCompareSwap || opcode == Opcode::kFetchAdd;
  }
  bool on_bulk_leg() const { return service == Service::kBulk; }
  constexpr bool has_xrceth() const { return service == Service::kXrc && !is(kResponse); }
  constexpr bool is(unsigned traits) const { return (TraitsOf(opcode) & traits) != 0; }
};

// Parses a UDP payload, which ends with the ICRC, but does not verify the ICRC. A MAD that offers a
// bulk leg is returned as a kBulkOffer packet for the QP that it names, with a BulkOffer payload.
Drop ParsePacket(Bytes in, Packet& out);

// Returns whether a UDP payload is `distance` places behind that of `leader` in a train. The two
// must have one size.
bool FollowsInTrain(Bytes leader, Bytes next, uint32_t distance);
// Adds `distance` to the sequence numbers in a UDP payload.
void AdvanceInTrain(MutableBytes udp_payload, uint32_t distance);

// Makes a packet, which was parsed from the first of `udp_payloads`, a train with as many of the
// others as follow it and pass `verify`. Their payloads are listed in `room`.
void ExtendTrain(Packet& packet, std::span<const Bytes> udp_payloads, std::span<Bytes> room,
                 auto verify) {
  const Bytes leader = udp_payloads.front();
  const auto offset = static_cast<size_t>(packet.payload.data() - leader.data());
  uint32_t count = 0;
  for (const Bytes next : udp_payloads.subspan(1)) {
    if (count == room.size() || !FollowsInTrain(leader, next, count + 1) || !verify(next)) break;
    room[count++] = next.subspan(offset, packet.payload.size());
  }
  packet.followers = room.first(count);
}

// Returns the size of the UDP payload, with padding and ICRC.
size_t PacketSize(const Packet& packet, size_t payload_size);

// Writes one packet's headers and padding to `out`, of PacketSize() bytes. Returns the place for
// the payload.
MutableBytes EmitPacket(const Packet& packet, size_t payload_size, MutableBytes out);

}  // namespace verbsd::wire
