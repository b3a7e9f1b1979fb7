#pragma once

#include "protocol/byte_stream.h"

namespace verbsd::datapath {

class IwarpQp;

// The byte stream of an iWARP connection. The control thread has it during MPA's startup, and then
// hands it to a QP.
class Stream : public ByteStream {
 public:
  // During startup, this signals an edge whenever the stream may be readable or writable.
  virtual int startup_fd() const = 0;
  // The QP's worker must be paused. From then on the stream calls IwarpQp::OnStreamReady.
  virtual void HandTo(IwarpQp& qp) = 0;
};

}  // namespace verbsd::datapath
