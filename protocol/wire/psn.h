#pragma once

#include <cstdint>

namespace verbsd::wire {

// A packet sequence number that does not wrap. The wire carries its low 24 bits, and a receiver
// restores the rest from a number it knows to be close, so ordinary comparisons hold everywhere.
using Psn = int64_t;

inline constexpr uint32_t kPsnMask = 0xffffff;

constexpr uint32_t WirePsn(Psn psn) { return static_cast<uint32_t>(psn) & kPsnMask; }

// The PSN that ends in `low_bits` and lies in the 2^23 before `near` or the 2^23 from it on.
constexpr Psn RestorePsn(uint32_t low_bits, Psn near) {
  return near + (static_cast<int32_t>((low_bits - WirePsn(near)) << 8) >> 8);
}

}  // namespace verbsd::wire
