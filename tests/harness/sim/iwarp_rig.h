#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "protocol/iwarp/queue_pair.h"
#include "tests/harness/sim/host.h"

namespace verbsd::sim {

// A stream that splits and joins as it likes, takes little at a time, and stalls.
class Pipe {
 public:
  struct Direction {
    std::deque<uint8_t> bytes;
    size_t arrived = 0;  // Of those, the ones that the reader can have.
    bool closed = false;
    bool ended = false;  // The close has arrived.
    bool moving = false;
    Buffer log;
    std::function<void()> wake_reader = [] {};
  };

  explicit Pipe(Network& network);

  // Side 0 writes to direction 0. It may be taken once.
  std::unique_ptr<ByteStream> End(int side);
  void Break(int error);
  void Thaw();

  std::array<Direction, 2> directions;
  size_t capacity;
  size_t segment_size;
  bool frozen = false;                 // Nothing arrives.
  std::optional<size_t> corrupt_byte;  // Of direction 0.

 private:
  class Stream;
  void Move(Direction& direction);

  Network& network_;
  bool preserves_write_boundaries_;
  int error_ = 0;
};

class IwarpEnd final : public Application {
 public:
  IwarpEnd(Host& on, iwarp::Scratch& scratch)
      : Application(on), qp(Parts(QpNumber{2}, IBV_QPT_RC), scratch) {}

  verbs::QueuePair& pair() override { return qp; }

  iwarp::Options options;
  iwarp::ConnectParams terms{4, 4};
  iwarp::QueuePair qp;
};

// Two QPs, which MPA's startup joins through a pipe.
struct IwarpPair {
  IwarpPair(Host& for_a, Host& for_b);

  // `a` initiates. `tamper` may change its request on the way.
  void Connect(const std::function<void(std::deque<uint8_t>&)>& tamper = [](auto&) {});

  Pipe pipe;
  IwarpEnd a, b;
};

}  // namespace verbsd::sim
