#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/wire/bytes.h"

namespace verbsd {

// One end of a reliable stream: the lower layer protocol of RFC 5044. No call blocks. Whoever runs
// the stream tells its user when there is something to read, room to write, or a new condition.
class ByteStream {
 public:
  enum class Condition : uint8_t {
    kOpen,
    kEnded,   // The peer has closed its half, and Read has given all that came before.
    kBroken,  // Refused, reset, timed out or aborted.
  };

  // Closes in order, if it is still open.
  virtual ~ByteStream() = default;

  // Each returns how many bytes it moved. A stream that is still connecting moves none.
  virtual size_t Read(MutableBytes out) = 0;
  virtual size_t Write(Bytes bytes) = 0;

  // Closes our half, after what has been written.
  virtual void Shutdown() = 0;
  virtual void Abort() = 0;

  // As the last Read or Write found it.
  virtual Condition condition() const = 0;
  // Why it is broken, as an errno.
  virtual int error() const = 0;

  // The effective maximum segment size.
  virtual size_t segment_size() const = 0;
  // Whether it avoids splitting a Write that fits a segment. It then gets an FPDU at a time.
  virtual bool keeps_records() const { return false; }
};

}  // namespace verbsd
