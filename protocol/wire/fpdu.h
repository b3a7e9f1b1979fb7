#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/wire/bytes.h"

// MPA's framing (RFC 5044 4): a length, the ULPDU, padding and a CRC, with markers among them.
// `position` is where an FPDU starts, counted from the first of its direction.
namespace verbsd::wire {

struct Framing {
  bool crc = false;
  bool markers = false;
};

inline constexpr size_t kFpduHeaderSize = 2;
// The longest ULPDU that a length can describe, with every marker that it can hold.
inline constexpr size_t kMaxFpduSize = size_t{65} << 10;

// The longest ULPDU whose FPDU fits a TCP segment: the MULPDU.
size_t MaxUlpduSize(Framing framing, size_t segment_size);

// Frames the ULPDU that stands kFpduHeaderSize into `out`. Returns the FPDU's size.
size_t SealFpdu(Framing framing, uint64_t position, size_t ulpdu_size, MutableBytes out);

struct Fpdu {
  enum class Status : uint8_t { kGood, kIncomplete, kBadCrc, kBadMarker };

  Status status = Status::kIncomplete;
  size_t size = 0;
  Bytes ulpdu;
};

// Checks the FPDU at the front of `in`. A ULPDU that markers have split is joined in `spare`.
Fpdu ParseFpdu(Framing framing, uint64_t position, Bytes in, MutableBytes spare);

}  // namespace verbsd::wire
