#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "protocol/byte_stream.h"
#include "protocol/iwarp/scratch.h"
#include "protocol/wire/fpdu.h"

namespace verbsd::iwarp {

// Finds each FPDU by its length field, however TCP split the stream (RFC 5044 5.2), and checks it.
class FpduReader {
 public:
  FpduReader(ByteStream& stream, Scratch& scratch, wire::Framing framing)
      : stream_(stream), scratch_(scratch), framing_(framing) {}

  // Reads up to `max_bytes` bytes, and returns how many. It reads none while a whole FPDU is left
  // over from the last turn, so TCP flow control holds the peer back.
  size_t BeginTurn(size_t max_bytes);
  wire::Fpdu Peek();
  void Pop(const wire::Fpdu& fpdu);
  // Damages an FPDU that Peek has returned, for an injected fault.
  void Corrupt(const wire::Fpdu& fpdu);
  void EndTurn();
  // Reads and forgets some bytes, and returns how many. No FPDU can be found after that.
  size_t Discard() { return stream_.Read(scratch_.incoming.bytes()); }

  // Returns the size of the FPDUs that have been popped.
  uint64_t position() const { return position_; }
  bool is_between_fpdus() const { return leftover_.empty(); }

 private:
  ByteStream& stream_;
  Scratch& scratch_;
  wire::Framing framing_;
  uint64_t position_ = 0;
  Bytes unparsed_;  // This points into the scratch buffer, or at the end of `leftover_`.
  std::vector<uint8_t> leftover_;
  bool needs_more_ = true;
};

}  // namespace verbsd::iwarp
