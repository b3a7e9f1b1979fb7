#include "tests/harness/sim/tcp/script.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

namespace verbsd::tcp {

Buffer Pattern(uint64_t offset, size_t size) {
  Buffer bytes(size);
  for (uint8_t& byte : bytes) byte = PatternAt(offset++);
  return bytes;
}

Buffer DatagramTo(const Endpoints& ends, const Segment& segment, Bytes payload) {
  Buffer datagram(ends.header_size() + segment.options_size());
  datagram.insert(datagram.end(), payload.begin(), payload.end());
  EmitSegment({ends.remote, ends.local, ends.remote_port, ends.local_port}, 0, segment, datagram);
  return datagram;
}

Time RunTimers(Stack& stack, Time now, Duration duration) {
  const Time end = now + duration;
  while (stack.deadline() <= end) {
    now = std::max(now, stack.deadline());
    stack.OnTimer(now);
    stack.Transmit(now, UINT32_MAX);
  }
  return end;
}

Stack& TcpScript::stack() {
  if (!stack_) stack_.emplace(static_cast<IpLayer&>(*this), counters_, SipKey{1, 2}, settings_);
  return *stack_;
}

std::string TcpScript::Connect() {
  socket_ = stack().Connect(now_, ends_);
  socket_->set_observer(this);
  return Sent();
}

void TcpScript::Establish(uint16_t window, std::optional<uint32_t> timestamp) {
  ASSERT_EQ(Connect(), "S 0");
  ASSERT_EQ(Receive({.flags = kSyn | kAck, .seq = 0, .window = window, .timestamp = timestamp}),
            ". 1 ack 1");
  ASSERT_TRUE(TakeReady());
}

void TcpScript::Deliver(const Incoming& in) {
  Segment segment{.seq = WireSeq(kPeerIss + in.seq),
                  .ack = WireSeq(iss_ + in.ack),
                  .flags = in.flags,
                  .window = in.window};
  if (segment.has(kSyn)) {
    segment.mss = syn_options_.mss;
    segment.window_scale = syn_options_.window_scale;
    segment.sack_permitted = syn_options_.sack;
  }
  if (in.timestamp) {
    const uint32_t latest = last_.timestamps.value_or(Timestamps{}).value;
    segment.timestamps = {*in.timestamp, in.echo.value_or(latest)};
  }
  for (const Range& block : in.sack) {
    segment.sack.push_back({WireSeq(iss_ + block.begin), WireSeq(iss_ + block.end)});
  }
  stack().Receive(now_, DatagramTo(ends_, segment, Pattern(in.seq - 1, in.size)));
}

std::string TcpScript::Receive(const Incoming& in) {
  Deliver(in);
  return Sent();
}

std::string TcpScript::Write(size_t size) {
  EXPECT_EQ(socket_->Write(Pattern(written_, size)), size);
  written_ += size;
  return Sent();
}

size_t TcpScript::Read(size_t size) {
  Buffer bytes(size);
  bytes.resize(socket_->Read(bytes));
  EXPECT_EQ(bytes, Pattern(read_, bytes.size()));
  read_ += bytes.size();
  return bytes.size();
}

std::string TcpScript::Wait(Duration duration) {
  now_ = RunTimers(stack(), now_, duration);
  return Sent();
}

std::string TcpScript::Sent() {
  stack().Transmit(now_, UINT32_MAX);
  return absl::StrJoin(std::exchange(sent_, {}), ", ");
}

MutableBytes TcpScript::Reserve(size_t size) {
  EXPECT_LE(size, mtu());
  tx_buffer_.assign(size, 0xee);
  return tx_buffer_;
}

void TcpScript::Commit(const wire::IpAddress& destination) {
  Endpoints ends;
  last_ = {};
  ASSERT_FALSE(ParseSegment(tx_buffer_, ends, last_));
  EXPECT_EQ(destination, ends_.remote);
  if (last_.has(kSyn)) iss_ = last_.seq;
  const Bytes payload = std::exchange(last_.payload, {});
  const uint32_t seq = last_.seq - iss_;
  EXPECT_EQ(Buffer(payload.begin(), payload.end()), Pattern(seq - 1, payload.size()));

  std::string text;
  for (int bit = 0; bit < 5; ++bit) {
    if (last_.flags >> bit & 1) text += "FSRP."[bit];
  }
  absl::StrAppend(&text, " ", seq);
  if (!payload.empty()) absl::StrAppend(&text, ":", seq + payload.size());
  if (last_.has(kAck)) absl::StrAppend(&text, " ack ", last_.ack - kPeerIss);
  if (!last_.sack.empty()) text += " sack";
  for (const SackBlock& block : last_.sack) {
    absl::StrAppend(&text, " ", block.left - kPeerIss, ":", block.right - kPeerIss);
  }
  sent_.push_back(text);
}

}  // namespace verbsd::tcp
