#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/wire/fpdu.h"

namespace verbsd::iwarp {

// Where a QP's bytes lie during its turn. All of a worker's QPs share one, so a connection has
// buffers of its own only for what a turn leaves over.
struct Scratch {
  // The most that a turn moves in each direction.
  static constexpr size_t kTurn = size_t{256} << 10;

  std::array<uint8_t, kTurn + wire::kMaxFpduSize> incoming;
  std::array<uint8_t, kTurn + 2 * wire::kMaxFpduSize> outgoing;
  std::array<uint8_t, wire::kMaxFpduSize> unmarked;
};

}  // namespace verbsd::iwarp
