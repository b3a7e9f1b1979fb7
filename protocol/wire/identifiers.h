#pragma once

#include <compare>
#include <cstdint>

#include "protocol/wire/big_endian.h"

// QP numbers, memory keys and PSNs have distinct types, so that the compiler refuses to mix them.
namespace verbsd::wire {

enum class QpNumber : uint32_t {};
enum class MemoryKey : uint32_t {};  // An L_Key, an R_Key or an STag.
using BeQpNumber = BigEndian<QpNumber, 3>;
using BeMemoryKey = BigEndian<MemoryKey>;

constexpr uint32_t ToInteger(QpNumber qp) { return static_cast<uint32_t>(qp); }
constexpr uint32_t ToInteger(MemoryKey key) { return static_cast<uint32_t>(key); }

// A packet sequence number that does not wrap. The wire carries its low 24 bits, and a receiver
// restores the rest from a number it knows to be close, so ordinary comparisons hold everywhere.
class Psn {
 public:
  constexpr explicit Psn(int64_t value) : value_(value) {}
  constexpr Psn() = default;

  constexpr auto operator<=>(const Psn&) const = default;
  constexpr int64_t operator-(Psn other) const { return value_ - other.value_; }
  constexpr Psn operator+(int64_t count) const { return Psn(value_ + count); }
  constexpr Psn operator-(int64_t count) const { return Psn(value_ - count); }
  constexpr Psn& operator+=(int64_t count) { return *this = *this + count; }
  constexpr Psn& operator++() { return *this += 1; }

 private:
  int64_t value_ = 0;
};

inline constexpr uint32_t kPsnMask = 0xffffff;

constexpr uint32_t WirePsn(Psn psn) { return static_cast<uint32_t>(psn - Psn(0)) & kPsnMask; }

// Returns the PSN that ends in `low_bits` and lies in [near - 2^23, near + 2^23).
constexpr Psn RestorePsn(uint32_t low_bits, Psn near) {
  return near + (static_cast<int32_t>((low_bits - WirePsn(near)) << 8) >> 8);
}

}  // namespace verbsd::wire
