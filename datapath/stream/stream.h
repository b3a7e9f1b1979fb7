#pragma once

#include "protocol/byte_stream.h"

namespace verbsd::datapath {

class IwarpQp;

// An iWARP connection's byte stream. The control thread hands it to a QP after MPA's startup.
class Stream : public ByteStream {
 public:
  // During startup, this signals an edge whenever the stream may be readable or writable.
  virtual int startup_fd() const = 0;
  // The QP's worker must be paused. From then on the stream calls IwarpQp::OnStreamReady.
  virtual void HandTo(IwarpQp& qp) = 0;
  // The stream stays on that worker, but calls the QP no more.
  virtual void LeaveQp() = 0;
};

}  // namespace verbsd::datapath
