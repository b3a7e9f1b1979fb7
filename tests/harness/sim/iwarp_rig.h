#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "protocol/iwarp/queue_pair.h"
#include "tests/harness/sim/host.h"

namespace verbsd::sim {

// A simulated TCP connection, which splits, coalesces and delays data at random.
class Pipe {
 public:
  struct Direction {
    std::deque<uint8_t> bytes;
    size_t arrived = 0;  // How many of `bytes` the reader can read.
    bool closed = false;
    bool ended = false;  // The writer's close has reached the reader.
    bool delivery_scheduled = false;
    Buffer log;
    std::function<void()> wake_reader = [] {};
  };

  explicit Pipe(Network& network);

  // Returns the stream that writes to `directions[side]`. Call it once for each side.
  std::unique_ptr<ByteStream> End(int side);
  void Break(int error);
  void Resume();

  std::array<Direction, 2> directions;
  size_t capacity;
  size_t segment_size;
  bool stalled = false;                // No data arrives until Resume().
  std::optional<size_t> corrupt_byte;  // An offset in the stream of direction 0.

 private:
  class Stream;
  void ScheduleDelivery(Direction& direction);

  Network& network_;
  bool preserves_write_boundaries_;
  int error_ = 0;
};

class IwarpEnd final : public Application {
 public:
  IwarpEnd(Host& on, iwarp::Scratch& scratch)
      : Application(on), qp(Parts(QpNumber{2}, IBV_QPT_RC), scratch) {}

  verbs::QueuePair& queue_pair() override { return qp; }

  iwarp::Options options;
  iwarp::ConnectParams terms{4, 4};
  iwarp::QueuePair qp;
};

// Two iWARP QPs and the pipe between them.
struct IwarpPair {
  IwarpPair(Host& for_a, Host& for_b);

  // Runs MPA startup with `a` as the initiator. `tamper` may change the MPA request in transit.
  void Connect(const std::function<void(std::deque<uint8_t>&)>& tamper = [](auto&) {});

  Pipe pipe;
  IwarpEnd a, b;
};

}  // namespace verbsd::sim
