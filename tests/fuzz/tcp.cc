#include <gtest/gtest.h>

#include "tests/fuzz/targets.h"
#include "tests/harness/sim/tcp/script.h"

// Fuzzes one TCP stack. The input acts as its application, its clock and its peers.
namespace verbsd::fuzz {
namespace {

using namespace std::chrono_literals;

// Each initial sequence number of the peer is kFirstIss plus a multiple of kPeriod, and its data
// repeats with that period. So the expected stream is the same whichever segments are accepted.
constexpr uint32_t kPeriod = 1 << 16;
constexpr uint32_t kFirstIss = 0xffffff00;
constexpr uint16_t kOwnPort = 4000, kFirstPeerPort = 5000;

struct TcpSlot {
  std::unique_ptr<tcp::Socket> socket;
  uint64_t read = 0;
  uint64_t written = 0;

  // These come from the stack's segments.
  uint32_t iss = 0;
  uint32_t snd_max = 0;
  uint32_t rcv_nxt = kFirstIss + 1;
  uint32_t timestamp = 0;

  // These come from the peer's segments.
  uint32_t snd_una = 0;
  bool uses_timestamps = false;
};

class TcpRun final : tcp::IpLayer, tcp::Observer {
 public:
  explicit TcpRun(Input& input) : input_(input) { Listen(); }

  void Step() {
    const uint8_t choice = input_.Byte();
    TcpSlot& slot = slots_[std::max(choice >> 6, 1) - 1];
    // clang-format off
    switch (choice % 16) {
      case 0:         Wait(input_.OneOf<Duration>({1ms, 10us, 50ms, 300ms, 2s, 45s, 130s})); break;
      case 1:         Open(slot); break;
      case 2: case 3: Write(slot); break;
      case 4:         Read(slot); break;
      case 5:         CloseOrMigrate(slot); break;
      case 6:         SendRaw(slot); break;
      case 7:         SendSyn(slot); break;
      default:        SendSegment(slot); break;
    }
    // clang-format on
    const uint32_t budget = std::array{UINT32_MAX, UINT32_MAX, 2U, 0U}[choice >> 4 & 3];
    stack_.Transmit(now_, budget);
    // If the SYN is held back, the peer may go on without it, and the stream's start is unknown.
    if (budget != UINT32_MAX && (choice % 16 == 1 || choice % 16 == 7)) checks_data_ = false;
  }

  void Finish() {
    for (TcpSlot& slot : slots_) slot.socket.reset();
    listener_.reset();
    Wait(10min);
    EXPECT_EQ(stack_.connection_count(), 0) << "a connection outlived its socket for good";
    EXPECT_EQ(stack_.deadline(), kNever);
  }

 private:
  size_t mtu() const override { return mtu_; }
  MutableBytes Reserve(size_t size) override {
    EXPECT_LE(size, mtu_);
    tx_buffer_.assign(size, 0xee);
    return tx_buffer_;
  }
  void OnReady() override {}

  void Commit(const wire::IpAddress& /*destination*/) override {
    tcp::Endpoints ends;
    tcp::Segment segment;
    ASSERT_FALSE(ParseSegment(tx_buffer_, ends, segment));
    const size_t index = ends.local_port - kFirstPeerPort;
    if (index >= slots_.size() || segment.has(tcp::kRst)) return;
    TcpSlot& slot = slots_[index];
    if (segment.has(tcp::kSyn)) slot.iss = slot.snd_max = slot.snd_una = segment.seq;
    if (segment.has(tcp::kAck)) slot.rcv_nxt = segment.ack;
    if (segment.timestamps) slot.timestamp = segment.timestamps->value;
    const uint32_t end = segment.seq + segment.length();
    if (static_cast<int32_t>(end - slot.snd_max) > 0) slot.snd_max = end;
    if (!checks_data_) return;
    EXPECT_TRUE(IsPattern(segment.payload, segment.seq - slot.iss - 1)) << "it sent a wrong byte";
  }

  static Bytes PatternFrom(uint64_t offset, size_t size) {
    static const Buffer twice = [] {
      Buffer bytes = tcp::Pattern(0, kPeriod);
      Append(bytes, tcp::Pattern(0, kPeriod));
      return bytes;
    }();
    return Bytes(twice).subspan(offset % kPeriod, size);
  }
  static bool IsPattern(Bytes bytes, uint64_t offset) {
    return std::ranges::equal(bytes, PatternFrom(offset, bytes.size()));
  }

  tcp::Endpoints EndsOf(const TcpSlot& slot) const {
    return {sim::AddressOf(1, ipv6_), sim::AddressOf(2, ipv6_), kOwnPort,
            static_cast<uint16_t>(kFirstPeerPort + (&slot - slots_.data()))};
  }

  void Listen() {
    listener_ = stack_.Listen(sim::AddressOf(1, ipv6_), kOwnPort, 1 + input_.Below(3));
    listener_->set_observer(this);
  }

  void Wait(Duration duration) {
    stack_.Transmit(now_, UINT32_MAX);
    now_ = tcp::RunTimers(stack_, now_, duration);
  }

  void Open(const TcpSlot& wanted) {
    std::unique_ptr<tcp::Socket> socket = listener_ ? listener_->Accept() : nullptr;
    if (socket == nullptr) socket = stack_.Connect(now_, EndsOf(wanted));
    if (socket == nullptr) return;
    const size_t index = socket->connection().ends().remote_port - kFirstPeerPort;
    if (index >= slots_.size()) return;
    socket->set_observer(this);
    TcpSlot& slot = slots_[index];
    slot.socket = std::move(socket);
    slot.read = slot.written = 0;
  }

  void Write(TcpSlot& slot) {
    if (slot.socket == nullptr) return;
    const size_t size = input_.Near(input_.OneOf<uint16_t>({1000, 20, 8000, 30000}));
    slot.written += slot.socket->Write(PatternFrom(slot.written, size));
  }

  void Read(TcpSlot& slot) {
    if (slot.socket == nullptr) return;
    Buffer bytes(input_.OneOf({20000, 1, 700}));
    bytes.resize(slot.socket->Read(bytes));
    EXPECT_TRUE(!checks_data_ || IsPattern(bytes, slot.read)) << "it gave a wrong byte";
    slot.read += bytes.size();
  }

  void CloseOrMigrate(TcpSlot& slot) {
    const uint32_t choice = input_.Below(8);
    if (choice == 7) return stack_.AbortAll(ENETDOWN);
    if (choice == 6) return listener_ ? listener_.reset() : Listen();
    if (slot.socket == nullptr) return;
    if (choice == 5) return slot.socket->Abort();
    if (choice == 2) {
      if (other_stack_.Adopt(*slot.socket)) {
        EXPECT_TRUE(stack_.Adopt(*slot.socket));
      }
      return;
    }
    choice >= 3 ? slot.socket.reset() : slot.socket->Shutdown();
  }

  void Deliver(TcpSlot& slot, tcp::Segment& segment, size_t size) {
    if (slot.uses_timestamps != input_.Rarely()) {
      segment.timestamps = {input_.Near(static_cast<uint32_t>(now_.time_since_epoch() / 1ms)),
                            input_.Near(slot.timestamp)};
    }
    while (segment.options_size() > tcp::kMaxOptionsSize) segment.sack.pop_back();
    const uint32_t offset = segment.seq + segment.has(tcp::kSyn) - kFirstIss - 1;
    stack_.Receive(now_, DatagramTo(EndsOf(slot), segment, PatternFrom(offset, size)));
  }

  void SendSyn(TcpSlot& slot) {
    const uint8_t bits = input_.Byte();
    tcp::Segment segment{.seq = kFirstIss + input_.Near(0U) * kPeriod,
                         .ack = input_.Near(slot.iss + 1),
                         .flags = static_cast<uint8_t>(tcp::kSyn | (bits & tcp::kAck)),
                         .window = input_.Near<uint16_t>(60000),
                         .sack_permitted = !(bits & 1)};
    if (!(bits & 2)) segment.mss = input_.Near<uint16_t>(1000);
    if (bits & 4) segment.window_scale = input_.Near<uint8_t>(2);
    if (bits >= 0xe0) segment.flags |= input_.Byte();
    slot.uses_timestamps = (bits & 8) != 0;
    Deliver(slot, segment, input_.Rarely() ? 100 : 0);
  }

  // Chooses a sequence number that is usually a whole number of segments away from `number`.
  uint32_t SeqNear(uint32_t number) {
    const uint8_t choice = input_.Byte();
    return input_.Near(choice < 0x80 ? number : number + (choice % 16 - 3) * 500);
  }

  void SendSegment(TcpSlot& slot) {
    const uint8_t bits = input_.Byte();
    tcp::Segment segment{
        .seq = SeqNear(slot.rcv_nxt),
        .ack = SeqNear(bits & 1 ? slot.snd_una : slot.snd_max),
        .flags = static_cast<uint8_t>(tcp::kAck ^ (bits >= 0xd0 ? input_.Byte() & ~tcp::kSyn : 0)),
        .window = bits & 2 ? input_.Near(input_.OneOf<uint16_t>({0, 1, 1500})) : uint16_t{60000}};
    if (segment.ack - slot.snd_una <= slot.snd_max - slot.snd_una) {
      slot.snd_una = segment.ack;
    }
    for (uint32_t blocks = bits & 4 ? 1 + input_.Below(4) : 0; blocks > 0; --blocks) {
      const uint32_t left = SeqNear(slot.snd_una + 1000);
      segment.sack.push_back({left, SeqNear(left + 1000)});
    }
    Deliver(slot, segment, bits & 8 ? input_.Near(input_.OneOf({500U, 1U, 4000U})) % 9000 : 0);
  }

  // Sends arbitrary options and perhaps a mutated header, usually marked as checksum-verified.
  void SendRaw(const TcpSlot& slot) {
    const tcp::Endpoints ends = EndsOf(slot);
    const Bytes options = input_.UpTo(input_.Below(48));
    const tcp::Segment segment{.seq = slot.rcv_nxt, .ack = slot.snd_max, .flags = input_.Byte()};
    const Buffer built = DatagramTo(ends, segment, options);
    Buffer datagram(built.begin(),
                    built.end() - (input_.Rarely() ? input_.Below(built.size()) : 0));
    const size_t at = ends.header_size() - sizeof(tcp::Header) + offsetof(tcp::Header, data_offset);
    if (at < datagram.size()) datagram[at] = input_.Byte() ^ 0x50;
    input_.MaybeMutate(datagram);
    checks_data_ = false;
    if (wire::Datagram ip; !wire::ParseIp(datagram, tcp::kIpProtocol, ip)) tcp::PeekEndpoints(ip);
    stack_.Receive(now_, datagram, !input_.Rarely());
  }

  Input& input_;
  const bool ipv6_ = input_.Rarely();
  const size_t mtu_ = input_.OneOf({1500, 9000, 1280});
  Time now_{1000s};
  bool checks_data_ = true;
  Buffer tx_buffer_;
  PortCounters counters_;
  tcp::Stack stack_{*this,
                    counters_,
                    {1, 2},
                    {.send_buffer = input_.OneOf({64U << 10, 4096U}),
                     .receive_buffer = input_.OneOf({512U << 10, 4096U}),
                     .max_time_wait = 1}};
  tcp::Stack other_stack_{*this, counters_, {3, 4}};  // This is another worker's stack.
  std::unique_ptr<tcp::Listener> listener_;
  std::array<TcpSlot, 3> slots_;
};

}  // namespace

void FuzzTcp(Input& input) {
  TcpRun run(input);
  while (input.NextStep()) run.Step();
  run.Finish();
}

}  // namespace verbsd::fuzz
