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

// Returns the test data at a stream offset. The pattern exposes a shift by any distance.
inline uint8_t PatternAt(uint64_t offset) {
  return static_cast<uint8_t>((offset * 0x9e3779b97f4a7c15) >> 56);
}
Buffer Pattern(uint64_t offset, size_t size);

// Builds the IP datagram of a segment from `ends.remote` to `ends.local`.
Buffer DatagramTo(const Endpoints& ends, const Segment& segment, Bytes payload = {});
// Fires the timers that expire within `duration`, and returns the time at its end.
Time RunTimers(Stack& stack, Time now, Duration duration);

// A stack, with the test as its peer. Each step returns what the stack sent, written as in
// "P. 1:1001 ack 1 sack 501:601, F. 1001 ack 1": the flags, with a dot for ACK, and sequence
// numbers that count from each side's SYN.
class TcpScript : public testing::Test, private IpLayer, private Observer {
 protected:
  struct Incoming {
    uint8_t flags = kAck;
    Seq seq = 1;
    size_t size = 0;
    Seq ack = 1;
    uint16_t window = 60000;
    std::vector<Range> sack;
    std::optional<uint32_t> timestamp;
    std::optional<uint32_t> echo;  // The default is the stack's latest timestamp.
  };

  struct SynOptions {
    std::optional<uint16_t> mss = 1000;
    std::optional<uint8_t> window_scale;
    bool sack = true;
  };

  // The peer's initial sequence number is so high that it wraps in every test.
  static constexpr uint32_t kPeerIss = 0xffffff00;

  // The first call creates the stack from `settings_`.
  Stack& stack();
  std::string Connect();
  void Establish(uint16_t window = 60000, std::optional<uint32_t> timestamp = {});

  // Delivers a segment without letting the stack transmit, as in the middle of a burst.
  void Deliver(const Incoming& in);
  std::string Receive(const Incoming& in);
  std::string Write(size_t size);
  // Checks the data, and returns how much there was.
  size_t Read(size_t size = 1 << 20);
  std::string Wait(Duration duration);
  std::string Sent();

  State state() const { return socket_->connection().state(); }
  bool TakeReady() { return std::exchange(ready_, false); }
  Observer* observer() { return this; }

  Settings settings_;
  SynOptions syn_options_;
  Endpoints ends_{sim::kAddressA, sim::kAddressB, 4000, 5000};
  Time now_{1000s};
  sim::ReportedCounters counters_;
  uint32_t iss_ = 0;
  Segment last_;  // The last segment that the stack sent, without its payload.
  uint64_t written_ = 0;
  std::optional<Stack> stack_;
  std::unique_ptr<Socket> socket_;

 private:
  size_t mtu() const override { return 1500; }
  MutableBytes Reserve(size_t size) override;
  void Commit(const wire::IpAddress& destination) override;
  void OnReady() override { ready_ = true; }

  Buffer tx_buffer_;
  std::vector<std::string> sent_;
  uint64_t read_ = 0;
  bool ready_ = false;
};

}  // namespace verbsd::tcp
