#pragma once

#include <cstdint>

namespace verbsd::daemon {

// What verbsctl asks for with abi::Call::kReport. The reply carries a file.
enum class Topic : uint8_t {
  kOverview,   // JSON: status and counters.
  kResources,  // JSON: the objects that the caller may see.
  // The body is a TapFilter, and the file has a TapRing for each worker. They are written for as
  // long as the connection is open.
  kTap,
};

}  // namespace verbsd::daemon
