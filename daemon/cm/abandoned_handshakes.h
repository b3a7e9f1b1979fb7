#pragma once

#include <list>
#include <memory>

#include "daemon/cm/handshake.h"
#include "datapath/stream/orphaned_streams.h"

namespace verbsd::daemon {

// Finishes an initiator's handshakes that no id wants any more. The peer may be accepting at that
// moment, and if it is siw, a close would then crash its kernel (see iwarp::SiwGuard).
class AbandonedHandshakes {
 public:
  explicit AbandonedHandshakes(EventLoop& loop) : orphans_(loop) {}

  void Adopt(std::unique_ptr<Handshake> handshake);

 private:
  void Close(Handshake& handshake);

  // This is left uninitialised, so that it takes no memory until it is used.
  std::unique_ptr<iwarp::Scratch> scratch_ = std::make_unique_for_overwrite<iwarp::Scratch>();
  PortCounters unreported_;
  datapath::OrphanedStreams orphans_;
  std::list<std::unique_ptr<Handshake>> awaiting_reply_;  // The oldest is first.
};

}  // namespace verbsd::daemon
