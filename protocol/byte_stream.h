#pragma once

#include <cstddef>
#include <cstdint>

#include "protocol/bytes.h"

namespace verbsd {

// One end of the TCP connection that MPA runs over. No call blocks. The stream's owner tells its
// user when there is data to read, room to write, or a new condition.
class ByteStream {
 public:
  enum class Condition : uint8_t {
    kOpen,
    kEnded,   // The peer has half-closed, and Read has returned all the data before that.
    kBroken,  // The connection was refused, reset or aborted, or it timed out.
  };

  // What TCP has made of the bytes written. A stream that is not TCP has only zeros.
  struct Statistics {
    uint64_t acknowledged = 0;
    uint64_t in_flight = 0;
    bool has_unsent = false;
    bool is_window_closed = false;
    // These wrap, and stay zero if the TCP counts its segments in the port's counters itself.
    uint32_t segments = 0;
    uint32_t retransmissions = 0;
  };

  // Closes gracefully, if the connection is still open.
  virtual ~ByteStream() = default;

  // Each returns how many bytes it moved. A stream that is still connecting moves none.
  virtual size_t Read(MutableBytes out) = 0;
  virtual size_t Write(Bytes bytes) = 0;

  // Half-closes the connection after the data that has been written.
  virtual void Shutdown() = 0;
  virtual void Abort() = 0;

  // Returns the condition that the last Read or Write found.
  virtual Condition condition() const = 0;
  // Returns the errno of a broken stream.
  virtual int error() const = 0;

  virtual Statistics statistics() const { return {}; }

  // Returns the effective maximum segment size, the EMSS of RFC 5044 4.5.
  virtual size_t segment_size() const = 0;
  // True if a Write that fits in one TCP segment is not split between two.
  virtual bool preserves_write_boundaries() const { return false; }
  // From now on, no TCP segment is to hold the end of one Write and the start of the next.
  virtual void EndSegmentsWithWrites() {}
};

}  // namespace verbsd
