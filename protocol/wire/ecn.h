#pragma once

#include <cstddef>
#include <cstdint>

// Explicit congestion notification: the low bits of the traffic class (RFC 3168 5), and the packet
// that reports a mark to the sender (IBTA annex A17.9.3).
namespace verbsd::wire {

enum class Ecn : uint8_t { kNotEct = 0, kEct1 = 1, kEct0 = 2, kCe = 3 };

constexpr Ecn EcnOf(uint8_t traffic_class) { return static_cast<Ecn>(traffic_class & 3); }

constexpr uint8_t WithEcn(uint8_t traffic_class, Ecn ecn) {
  return static_cast<uint8_t>((traffic_class & ~3) | static_cast<uint8_t>(ecn));
}

inline constexpr size_t kCnpReservedBytes = 16;

}  // namespace verbsd::wire
