#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "protocol/renewable_buffer.h"
#include "protocol/wire/fpdu.h"

namespace verbsd::iwarp {

// The buffers that a QP uses during its turn, which is one call of Transmit. All of a worker's QPs
// share them, so a connection allocates memory only for what a turn leaves over.
struct Scratch {
  static constexpr size_t kBytesPerTurn = size_t{256} << 10;

  RenewableBuffer incoming{kBytesPerTurn + wire::kMaxFpduSize};
  std::array<uint8_t, kBytesPerTurn + 2 * wire::kMaxFpduSize> outgoing;
  std::array<uint8_t, wire::kMaxFpduSize> unmarked;
};

}  // namespace verbsd::iwarp
