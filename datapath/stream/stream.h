#pragma once

#include "protocol/byte_stream.h"

namespace verbsd::datapath {

class Qp;

// An iWARP connection's stream. The control thread has it for MPA's startup, and then a QP has it.
class Stream : public ByteStream {
 public:
  // Signals an edge whenever the control thread should look.
  virtual int startup_fd() const = 0;
  // Called under a Pause of the QP's worker. From then on the stream calls Qp::OnStreamNews.
  virtual void HandTo(Qp& qp) = 0;
};

}  // namespace verbsd::datapath
