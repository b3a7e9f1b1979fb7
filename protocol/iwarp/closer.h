#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "protocol/iwarp/fpdu_reader.h"
#include "protocol/iwarp/fpdu_writer.h"
#include "protocol/iwarp/siw_guard.h"

namespace verbsd::iwarp {

// Ends a stream gracefully once its QP has left it, and needs nothing of that QP. It waits for the
// SiwGuard, sends any Terminate, and half-closes (RFC 5040 6.2.1). Closing with unread data would
// send a reset, so it then discards what comes until the peer closes too.
class Closer {
 public:
  struct Remains {
    std::unique_ptr<ByteStream> stream;
    FpduReader reader;
    FpduWriter writer;
    SiwGuard guard;
    std::vector<uint8_t> terminate;  // The Terminate to send, or empty.
    bool shut_down = false;
  };

  Closer(Remains remains, Time give_up) : remains_(std::move(remains)), give_up_(give_up) {}
  // Takes an initiator's stream that has been accepted, and that no QP wants.
  Closer(Time now, std::unique_ptr<ByteStream> stream, Scratch& scratch, PortCounters& counters,
         const NegotiatedParams& negotiated);

  // Call this when the stream is ready, and at the deadline. Returns false when it has finished.
  bool Run(Time now);
  Time deadline() const { return std::min({read_again_, remains_.guard.deadline(), give_up_}); }

  // While this is true, closing the stream could harm the peer, and the deadlines alone are enough
  // to make progress.
  bool is_waiting() const { return remains_.guard.is_waiting(); }
  ByteStream& stream() const { return *remains_.stream; }

 private:
  size_t Discard();

  Remains remains_;
  const Time give_up_;
  Time read_again_ = kNever;
};

}  // namespace verbsd::iwarp
