#pragma once

#include <cstdint>

namespace verbsd::tcp {

// A sequence number that does not wrap. The wire carries its low 32 bits, and a receiver restores
// the rest from a number it knows to be close, so ordinary comparisons hold everywhere.
using Seq = int64_t;

constexpr uint32_t WireSeq(Seq seq) { return static_cast<uint32_t>(seq); }

constexpr Seq RestoreSeq(uint32_t low_bits, Seq near) {
  return near + static_cast<int32_t>(low_bits - WireSeq(near));
}

// From `begin` up to, and not including, `end`.
struct Range {
  Seq begin = 0;
  Seq end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
};

}  // namespace verbsd::tcp
