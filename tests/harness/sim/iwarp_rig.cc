#include "tests/harness/sim/iwarp_rig.h"

#include <gtest/gtest.h>

namespace verbsd::sim {
namespace {

// All QPs share this buffer, as in a worker, which exposes any QP that relies on its contents.
iwarp::Scratch scratch;

}  // namespace

class Pipe::Stream final : public ByteStream {
 public:
  Stream(Pipe& pipe, int side)
      : pipe_(pipe), out_(pipe.directions[side]), in_(pipe.directions[1 - side]) {}
  ~Stream() override {
    in_.wake_reader = [] {};
    Shutdown();
  }

  size_t Read(MutableBytes to) override {
    if (condition_ != Condition::kOpen) return 0;
    const size_t count = std::min(to.size(), in_.arrived);
    std::copy_n(in_.bytes.begin(), count, to.begin());
    in_.bytes.erase(in_.bytes.begin(), in_.bytes.begin() + static_cast<ptrdiff_t>(count));
    in_.arrived -= count;
    if (count != 0) pipe_.network_.After(1us, [&writer = out_] { writer.wake_reader(); });
    if (count == 0 && in_.ended) condition_ = Condition::kEnded;
    if (count == 0 && pipe_.error_ != 0) condition_ = Condition::kBroken;
    return count;
  }

  size_t Write(Bytes bytes) override {
    EXPECT_FALSE(out_.closed) << "a write after the close";
    if (pipe_.error_ != 0) return 0;
    bytes = bytes.first(std::min(bytes.size(), pipe_.capacity - out_.bytes.size()));
    for (const uint8_t byte : bytes) {
      const bool corrupt =
          &out_ == pipe_.directions.data() && out_.log.size() == pipe_.corrupt_byte;
      out_.bytes.push_back(corrupt ? byte ^ 0x10 : byte);
      out_.log.push_back(byte);
    }
    pipe_.ScheduleDelivery(out_);
    return bytes.size();
  }

  void Shutdown() override {
    out_.closed = true;
    pipe_.ScheduleDelivery(out_);
  }
  void Abort() override {
    condition_ = Condition::kBroken;
    pipe_.Break(ECONNRESET);
  }
  Condition condition() const override { return condition_; }
  int error() const override { return pipe_.error_; }
  size_t segment_size() const override { return pipe_.segment_size; }
  bool preserves_write_boundaries() const override { return pipe_.preserves_write_boundaries_; }

 private:
  Pipe& pipe_;
  Direction& out_;
  Direction& in_;
  Condition condition_ = Condition::kOpen;
};

Pipe::Pipe(Network& network)
    : capacity(size_t{1} << network.rng.Between(7, 19)),
      segment_size(network.rng.Chance(0.1) ? 65535 : network.rng.Between(88, 3000)),
      network_(network),
      preserves_write_boundaries_(network.rng.Chance(0.3)) {}

std::unique_ptr<ByteStream> Pipe::End(int side) { return std::make_unique<Stream>(*this, side); }

void Pipe::ScheduleDelivery(Direction& direction) {
  if (direction.ended || std::exchange(direction.delivery_scheduled, true)) return;
  Rng& rng = network_.rng;
  network_.After(rng.Chance(0.01) ? 2ms : 5us, [this, &direction, &rng] {
    direction.delivery_scheduled = false;
    if (stalled || error_ != 0) return;
    const size_t max_bytes = rng.Between(1, rng.Chance(0.3) ? 8 : 1U << rng.Between(4, 18));
    direction.arrived = std::min(direction.arrived + max_bytes, direction.bytes.size());
    if (direction.arrived < direction.bytes.size()) {
      ScheduleDelivery(direction);
    } else {
      direction.ended = direction.closed;
    }
    direction.wake_reader();
  });
}

void Pipe::Resume() {
  stalled = false;
  for (Direction& direction : directions) ScheduleDelivery(direction);
}

void Pipe::Break(int error) {
  if (error_ == 0) error_ = error;
  for (Direction& direction : directions) {
    network_.After(1us, [&direction] { direction.wake_reader(); });
  }
}

IwarpPair::IwarpPair(Host& for_a, Host& for_b)
    : pipe(for_a.network), a(for_a, scratch), b(for_b, scratch) {}

void IwarpPair::Connect(const std::function<void(std::deque<uint8_t>&)>& tamper) {
  using Phase = iwarp::Startup::State;
  Network& network = a.host.network;
  std::array streams{pipe.End(0), pipe.End(1)};
  a.terms.private_data.assign(network.rng.Between(0, 508), 'a');
  b.terms.private_data.assign(network.rng.Between(0, 508), 'b');
  iwarp::Startup initiator(*streams[0], a.options, a.terms);
  iwarp::Startup responder(*streams[1], b.options);
  initiator.Poll();
  tamper(pipe.directions[0].bytes);
  ASSERT_TRUE(network.RunUntil([&] {
    const Phase state = responder.Poll();
    initiator.Poll();
    return state == Phase::kRequested;
  }));
  EXPECT_EQ(responder.peer_params().private_data, a.terms.private_data);

  pipe.directions[0].wake_reader = [this] { b.Wake(); };
  b.qp.Connect(network.now(), std::move(streams[1]), responder.Accept(b.terms));
  ASSERT_TRUE(network.RunUntil([&] { return initiator.Poll() == Phase::kAccepted; }));
  EXPECT_EQ(initiator.peer_params().private_data, b.terms.private_data);
  pipe.directions[1].wake_reader = [this] { a.Wake(); };
  a.qp.Connect(network.now(), std::move(streams[0]), initiator.Negotiated());
}

}  // namespace verbsd::sim
