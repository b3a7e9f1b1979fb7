#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "protocol/tcp/socket.h"
#include "protocol/tcp/stack.h"
#include "tests/harness/sim/counters.h"
#include "tests/harness/sim/network.h"

namespace verbsd::tcp {

using sim::Buffer;
using enum PortCounter;
using Condition = ByteStream::Condition;

// The byte at each place in a stream. It shows a slip of any size.
inline uint8_t PatternAt(uint64_t offset) {
  return static_cast<uint8_t>((offset * 0x9e3779b97f4a7c15) >> 56);
}
Buffer Pattern(uint64_t offset, size_t size);

// A segment that arrives at `ends`.
Buffer DatagramTo(const Endpoints& ends, const Segment& segment, Bytes payload = {});

// A stack, with the test as its peer. Each step returns what the stack sent, written as in
// "P. 1:1001 ack 1 sack 501:601, F. 1001 ack 1": the flags, with a dot for ACK, and sequence
// numbers that count from each side's SYN.
class TcpScript : public testing::Test, private IpLayer, private Observer {
 protected:
  struct In {
    uint8_t flags = kAck;
    Seq seq = 1;
    size_t size = 0;
    Seq ack = 1;
    uint16_t window = 60000;
    std::vector<Range> sack;
    std::optional<uint32_t> timestamp;
    std::optional<uint32_t> echo;  // By default, the stack's latest.
  };

  // What the peer's SYN offers.
  struct Offer {
    std::optional<uint16_t> mss = 1000;
    std::optional<uint8_t> window_scale;
    bool sack = true;
  };

  // So close to the end that every test's numbers wrap.
  static constexpr uint32_t kPeerIss = 0xffffff00;

  // Made on first use, with `settings_`.
  Stack& stack();
  std::string Connect();
  void Establish(uint16_t window = 60000, std::optional<uint32_t> timestamp = {});

  // Without a turn at sending, as in the middle of a burst.
  void Deliver(const In& in);
  std::string Receive(const In& in);
  std::string Write(size_t size);
  // Checks the data, and returns how much there was.
  size_t Read(size_t size = 1 << 20);
  std::string Wait(Duration duration);
  std::string Sent();

  State state() const { return socket_->connection().state(); }
  bool TakeReady() { return std::exchange(ready_, false); }
  Observer* observer() { return this; }

  Settings settings_;
  Offer offer_;
  Endpoints ends_{wire::IpAddress::FromV4({192, 0, 2, 1}), wire::IpAddress::FromV4({192, 0, 2, 2}),
                  4000, 5000};
  Time now_{1000s};
  sim::ReportedCounters counters_;
  uint32_t iss_ = 0;
  Segment last_;  // That the stack sent, without its payload.
  uint64_t written_ = 0;
  std::optional<Stack> stack_;
  std::unique_ptr<Socket> socket_;

 private:
  size_t mtu() const override { return 1500; }
  MutableBytes Reserve(size_t size) override;
  void Commit(const wire::IpAddress& destination) override;
  void OnReady() override { ready_ = true; }

  Buffer building_;
  std::vector<std::string> sent_;
  uint64_t read_ = 0;
  bool ready_ = false;
};

}  // namespace verbsd::tcp
