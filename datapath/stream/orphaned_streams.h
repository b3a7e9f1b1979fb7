#pragma once

#include <list>
#include <memory>

#include "datapath/os/event_loop.h"
#include "protocol/iwarp/closer.h"

namespace verbsd::datapath {

// Keeps streams that no QP has, for as long as closing them could harm their peers.
class OrphanedStreams {
 public:
  explicit OrphanedStreams(EventLoop& loop) : loop_(loop) {}

  // The closer must have run once.
  void Adopt(std::unique_ptr<iwarp::Closer> closer);

 private:
  struct Orphan {
    std::unique_ptr<iwarp::Closer> closer;
    std::optional<EventLoop::Timeout> timer;
  };

  EventLoop& loop_;
  std::list<Orphan> orphans_;  // The oldest is first.
};

}  // namespace verbsd::datapath
