#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/bytes.h"
#include "protocol/wire/rdmap.h"

// A DDP segment (RFC 5041 4), whose header also holds RDMAP's control field.
namespace verbsd::wire {

struct DdpControl {
  static constexpr uint8_t kTagged = 0x80, kLast = 0x40, kVersionMask = 0x03;

  uint8_t ddp;
  uint8_t rdmap;  // The version in the top two bits, and the opcode in the low four.
};

struct TaggedHeader {
  DdpControl control;
  BeMemoryKey stag;
  Be64 tagged_offset;
};

struct UntaggedHeader {
  DdpControl control;
  BeMemoryKey invalidate_stag;
  Be32 queue;
  Be32 msn;
  Be32 message_offset;
};

struct Segment {
  static constexpr uint8_t kVersion = 1;

  RdmapOpcode opcode = RdmapOpcode::kWrite;
  bool tagged = IsTagged(opcode);
  bool last = true;
  uint8_t ddp_version = kVersion;
  uint8_t rdmap_version = kVersion;
  MemoryKey stag{};  // The buffer's STag if tagged, or else the Invalidate STag.
  uint32_t queue = QueueOf(opcode);
  uint32_t msn = 0;
  uint64_t offset = 0;  // The tagged offset (TO), or else the message offset (MO).
  Bytes payload;

  size_t header_size() const { return tagged ? sizeof(TaggedHeader) : sizeof(UntaggedHeader); }
};

// Returns nothing if the ULPDU is shorter than its DDP header.
inline std::optional<Segment> ParseSegment(Bytes ulpdu) {
  if (ulpdu.size() < sizeof(TaggedHeader)) return std::nullopt;
  const DdpControl control{ulpdu[0], ulpdu[1]};
  Segment segment{.opcode = static_cast<RdmapOpcode>(control.rdmap & 0xf),
                  .tagged = (control.ddp & DdpControl::kTagged) != 0,
                  .last = (control.ddp & DdpControl::kLast) != 0,
                  .ddp_version = static_cast<uint8_t>(control.ddp & DdpControl::kVersionMask),
                  .rdmap_version = static_cast<uint8_t>(control.rdmap >> 6)};
  if (ulpdu.size() < segment.header_size()) return std::nullopt;
  if (segment.tagged) {
    const auto header = Take<TaggedHeader>(ulpdu);
    segment.stag = header.stag;
    segment.offset = header.tagged_offset;
  } else {
    const auto header = Take<UntaggedHeader>(ulpdu);
    segment.stag = header.invalidate_stag;
    segment.queue = header.queue;
    segment.msn = header.msn;
    segment.offset = header.message_offset;
  }
  segment.payload = ulpdu;
  return segment;
}

// Writes the header, and returns the room after it.
inline MutableBytes EmitSegmentHeader(const Segment& segment, MutableBytes out) {
  const DdpControl control{
      static_cast<uint8_t>((segment.tagged ? DdpControl::kTagged : 0) |
                           (segment.last ? DdpControl::kLast : 0) | segment.ddp_version),
      static_cast<uint8_t>(segment.rdmap_version << 6 | static_cast<uint8_t>(segment.opcode))};
  if (segment.tagged) {
    Put(out, TaggedHeader{control, segment.stag, segment.offset});
  } else {
    Put(out, UntaggedHeader{control, segment.stag, segment.queue, segment.msn,
                            static_cast<uint32_t>(segment.offset)});
  }
  return out;
}

}  // namespace verbsd::wire
