#pragma once

#include <cstdint>

namespace verbsd::daemon {

// The reports that verbsctl requests with abi::Call::kReport. The reply carries a memfd.
enum class Topic : uint8_t {
  kOverview,   // JSON: status and counters.
  kResources,  // JSON: the objects that the caller may see.
  // The body is a CaptureFilter, and the file has a CaptureRing for each worker. They are written
  // for as long as the connection is open.
  kCapture,
};

}  // namespace verbsd::daemon
