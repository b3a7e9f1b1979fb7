#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/iwarp/scratch.h"
#include "protocol/wire/fpdu.h"

namespace verbsd::iwarp {

// Finds whole, checked FPDUs in a stream, however it was split.
class FpduReader {
 public:
  FpduReader(ByteStream& stream, Scratch& scratch, wire::Framing framing)
      : stream_(stream), scratch_(scratch), framing_(framing) {}

  // Reads up to `most` bytes, and returns how many. While whole FPDUs are left over from the last
  // turn it reads none, so the stream holds the peer back.
  size_t BeginTurn(size_t most);
  wire::Fpdu Peek();
  void Pop(const wire::Fpdu& fpdu);
  void EndTurn();

  bool is_between_fpdus() const { return held_.empty(); }

 private:
  ByteStream& stream_;
  Scratch& scratch_;
  wire::Framing framing_;
  uint64_t position_ = 0;
  Bytes unparsed_;  // In the scratch, or at the end of `held_`.
  std::vector<uint8_t> held_;
  bool needs_more_ = true;
};

}  // namespace verbsd::iwarp
