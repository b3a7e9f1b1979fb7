#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/bytes.h"

// MPA's FPDU (RFC 5044 4): a length, the ULPDU, padding and a CRC, with optional markers among
// them. `position` is the FPDU's offset in the stream, counted from the first FPDU.
namespace verbsd::wire {

struct Framing {
  bool crc = false;
  bool markers = false;
};

inline constexpr size_t kFpduHeaderSize = 2;
// This holds the longest ULPDU that the length field allows, with all its markers.
inline constexpr size_t kMaxFpduSize = size_t{65} << 10;

// Returns the MULPDU (RFC 5044 4.5): the longest ULPDU whose FPDU fits in a TCP segment.
size_t MaxUlpduSize(Framing framing, size_t segment_size);

// Frames the ULPDU that starts at offset kFpduHeaderSize in `out`. Returns the FPDU's size.
size_t SealFpdu(Framing framing, uint64_t position, size_t ulpdu_size, MutableBytes out);

// Inverts a bit in the middle of a framed FPDU.
inline void CorruptFpdu(MutableBytes fpdu, size_t ulpdu_size) {
  fpdu[kFpduHeaderSize + ulpdu_size / 2] ^= 1;
}

struct Fpdu {
  enum class Status : uint8_t { kGood, kIncomplete, kBadCrc, kBadMarker };

  Status status = Status::kIncomplete;
  size_t size = 0;
  Bytes ulpdu;
};

// Checks the FPDU at the front of `in`. A ULPDU that markers have split is joined in `spare`.
Fpdu ParseFpdu(Framing framing, uint64_t position, Bytes in, MutableBytes spare);

}  // namespace verbsd::wire
