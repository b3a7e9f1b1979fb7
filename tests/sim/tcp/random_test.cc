#include <algorithm>
#include <array>
#include <set>

#include "tests/harness/sim/host.h"
#include "tests/harness/sim/tcp/script.h"

// Two TCP stacks, with network faults chosen by a seed.
namespace verbsd::tcp {
namespace {

using sim::Rng;

template <typename T>
T OneOf(Rng& rng, std::initializer_list<T> choices) {
  return choices.begin()[rng.Bits() % choices.size()];
}

// The network and the fault probabilities that a seed selects.
struct Scenario {
  explicit Scenario(uint64_t seed) : network(seed) {
    if (rng.Chance(0.85)) {
      faults = {.drop = OneOf(rng, {0.0, 0.005, 0.02, 0.15}),
                .duplicate = OneOf(rng, {0.0, 0.05}),
                .corrupt = OneOf(rng, {0.0, 0.01}),
                .delay = OneOf(rng, {0.0, 0.02, 0.3}),
                .max_delay = OneOf<Duration>(rng, {50us, 5ms, 500ms})};
      outages = OneOf(rng, {0.0, 0.003});
      junk = OneOf(rng, {0.0, 0.05});
    }
    if (rng.Chance(0.5)) {
      ends.local = {{0x20, 0x01, 0x0d, 0xb8, 1}};
      ends.remote = {{0x20, 0x01, 0x0d, 0xb8, 2}};
    }
  }

  bool faultless() const {
    return faults.drop + faults.duplicate + faults.corrupt + faults.delay + outages + junk == 0;
  }

  sim::Network network;
  Rng& rng = network.rng;
  sim::Faults& faults = network.faults;
  double outages = 0;
  double junk = 0;
  // Forged segments fall in the window, as an on-path attacker's do, so data is not checked.
  bool junk_in_window = false;
  Time outage_end{};
  // A middlebox may strip these options from the SYN.
  bool strip_sack = rng.Chance(0.2);
  bool strip_timestamps = rng.Chance(0.2);
  bool strip_scale = rng.Chance(0.2);
  size_t mtu = OneOf(rng, {1280, 1500, 4200});
  Endpoints ends{sim::kAddressA, sim::kAddressB, 4000, 5000};
  PortCounters counters;
};

// A stack, and a user that writes records and reads, with random pauses.
class Node final : IpLayer, Observer {
 public:
  Node(Scenario& scenario, const Endpoints& ends)
      : scenario_(scenario), rng_(scenario.rng), ends_(ends) {
    settings_.send_buffer = OneOf(rng_, {1, 20000, 512 << 10});
    settings_.receive_buffer = OneOf(rng_, {700, 20000, 100000, 512 << 10});
    // The timeouts are so long that only a bug can stop a transfer.
    settings_.handshake_timeout = settings_.user_timeout = settings_.linger = 100h;
    settings_.keep_alive_probes = scenario.junk_in_window ? 3 : 1000;
    if (scenario.junk_in_window) {
      settings_.handshake_timeout = settings_.user_timeout = settings_.linger = 99s;
    }
    for (auto& stack : stacks_) {
      stack.emplace(static_cast<IpLayer&>(*this), scenario.counters, secret_, settings_);
    }
  }

  void SetPeer(Node& peer) { peer_ = &peer; }
  void Listen() {
    listener_ = stack().Listen(ends_.local, ends_.local_port, 4);
    listener_->set_observer(this);
  }
  void Connect() {
    socket_ = stack().Connect(now(), ends_);
    socket_->set_observer(this);
    SchedulePoll();
  }
  void CloseAll() {
    listener_.reset();
    socket_.reset();
    SchedulePoll();
  }

  // Returns when to connect so that the initial sequence number is just short of wrapping.
  Duration TimeToWrap() {
    const auto hash = static_cast<uint32_t>(SipHash(secret_, AsBytes(ends_)));
    return (0U - hash - rng_.Between(0, 20000)) * 4us;
  }

  bool done() const { return ended_ && written_ == total_; }
  uint64_t total() const { return total_; }
  uint64_t read() const { return read_; }
  int error() const { return socket_ ? socket_->error() : 0; }
  size_t connection_count() { return stack().connection_count(); }

 private:
  Time now() const { return scenario_.network.now(); }
  Stack& stack() { return *stacks_[current_]; }

  // What arrives within a few microseconds makes one burst.
  void SchedulePoll() {
    if (std::exchange(poll_scheduled_, true)) return;
    scenario_.network.After(Duration(rng_.Between(0, 5000)), [this] {
      stack().OnTimer(now());
      stack().Transmit(now(), rng_.Between(1, 64));
      poll_scheduled_ = false;
      if (stack().has_output()) SchedulePoll();
      if (stack().deadline() >= timer_at_ && timer_at_ > now()) return;
      timer_at_ = stack().deadline();
      if (timer_at_ != kNever) scenario_.network.At(timer_at_, [this] { SchedulePoll(); });
    });
  }

  // The user acts only when notified, so a missed notification stalls the test.
  void OnReady() override {
    if (std::exchange(user_scheduled_, true)) return;
    const Duration pause = rng_.Chance(pause_chance_) ? rng_.Between(1, 2000) * 1ms : 1us;
    scenario_.network.After(pause, [this] {
      user_scheduled_ = false;
      if (listener_ && !socket_) Accept();
      if (socket_) ReadAndWrite();
      SchedulePoll();
    });
  }

  // The accepted connection moves to another thread's stack, as it does in the daemon.
  void Accept() {
    socket_ = listener_->Accept();
    if (!socket_) return;
    listener_.reset();
    socket_->set_observer(this);
    current_ = 1;
    stack().Adopt(*socket_);
  }

  void ReadAndWrite() {
    Buffer bytes(rng_.Between(1, 30000));
    bytes.resize(socket_->Read(bytes));
    if (!scenario_.junk_in_window) {
      ASSERT_TRUE(bytes == Pattern(read_, bytes.size())) << "at " << read_;
    }
    read_ += bytes.size();
    ended_ |= socket_->connection().peer_has_closed() && socket_->connection().readable() == 0;
    if (!bytes.empty()) OnReady();

    while (written_ < total_) {
      const uint32_t most = OneOf(rng_, {40U, 600U, 5000U});
      const size_t size =
          std::min<size_t>({rng_.Between(1, most), socket_->segment_size(), total_ - written_});
      const size_t taken = socket_->Write(Pattern(written_, size));
      if (taken == 0) return;
      ASSERT_EQ(taken, size);
      written_ += size;
      record_ends_.insert(written_);
      if (rng_.Chance(0.05)) return OnReady();
    }
    socket_->Shutdown();
  }

  size_t mtu() const override { return scenario_.mtu; }

  MutableBytes Reserve(size_t size) override {
    EXPECT_LE(size, mtu());
    tx_buffer_.resize(size);
    return tx_buffer_;
  }

  void Commit(const wire::IpAddress&) override {
    Endpoints ends;
    Segment segment;
    ASSERT_FALSE(ParseSegment(tx_buffer_, ends, segment));
    if (segment.has(kSyn)) {
      iss_ = segment.seq;
      if (scenario_.strip_sack) segment.sack_permitted = false;
      if (scenario_.strip_timestamps) segment.timestamps.reset();
      if (scenario_.strip_scale) segment.window_scale.reset();
    }
    CheckAlignment(segment);
    if (rng_.Chance(scenario_.junk)) SendToPeer(ForgeFrom(ends, segment));
    SendToPeer(DatagramTo(ends, segment, segment.payload));
  }

  // Only a peer's small window may divide a record.
  void CheckAlignment(const Segment& segment) {
    if (segment.payload.empty() || peer_->settings_.receive_buffer < 512 << 10 ||
        scenario_.junk_in_window || peer_->pause_chance_ > 0 || scenario_.strip_scale) {
      return;
    }
    const uint32_t offset = segment.seq - iss_ - 1;
    EXPECT_TRUE(record_ends_.contains(offset) &&
                record_ends_.contains(offset + segment.payload.size()))
        << "at " << offset;
  }

  Buffer ForgeFrom(const Endpoints& ends, Segment segment) {
    const auto jitter = [&] { return rng_.Chance(0.3) ? 0 : rng_.Between(0, 8000) - 4000; };
    const uint32_t far = rng_.Between(1U << 24, 255U << 24);
    if (rng_.Chance(0.3)) segment.flags = static_cast<uint8_t>(rng_.Bits());
    segment.window = static_cast<uint16_t>(rng_.Bits() >> rng_.Between(46, 63));
    if (scenario_.junk_in_window) {
      if (rng_.Chance(0.9)) segment.flags &= ~kRst;
      segment.seq += jitter();
      segment.ack += jitter();
    } else if (segment.has(kSyn) && !segment.has(kAck)) {
      segment.flags |= kFin;  // A plain SYN would open a connection of its own.
    } else {
      segment.seq += far;
      segment.ack += far;
    }
    while (segment.options_size() + 12 <= kMaxOptionsSize && rng_.Chance(0.5)) {
      segment.sack.push_back({segment.ack + jitter(), segment.ack + jitter()});
    }
    return DatagramTo(ends, segment, Buffer(rng_.Between(0, 1) * rng_.Between(0, 1000), 0xbd));
  }

  void SendToPeer(Buffer datagram) {
    const sim::Faults& faults = scenario_.faults;
    if (rng_.Chance(scenario_.outages)) scenario_.outage_end = now() + rng_.Between(1, 5000) * 1ms;
    if (now() < scenario_.outage_end || rng_.Chance(faults.drop)) return;
    if (rng_.Chance(faults.corrupt)) {
      datagram[rng_.Bits() % datagram.size()] ^= static_cast<uint8_t>(1 << rng_.Between(0, 7));
    }
    for (int copies = rng_.Chance(faults.duplicate) ? 2 : 1; copies > 0; --copies) {
      Duration delay = sim::Network::kLatency;
      if (rng_.Chance(faults.delay)) {
        delay += Duration(rng_.Bits() % faults.max_delay.count());
      }
      scenario_.network.After(delay, [peer = peer_, datagram] {
        peer->stack().Receive(peer->now(), datagram);
        peer->SchedulePoll();
      });
    }
  }

  Scenario& scenario_;
  Rng& rng_;
  Endpoints ends_;
  Node* peer_ = nullptr;
  SipKey secret_{rng_.Bits(), rng_.Bits()};
  Settings settings_;
  std::array<std::optional<Stack>, 2> stacks_;
  size_t current_ = 0;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Socket> socket_;
  Buffer tx_buffer_;
  uint32_t iss_ = 0;
  bool poll_scheduled_ = false;
  Time timer_at_ = kNever;

  double pause_chance_ = OneOf(rng_, {0.0, 0.0, 0.1});
  uint64_t total_ = rng_.Between(0, OneOf(rng_, {100U, 30000U, 300000U}));
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  std::set<uint64_t> record_ends_{0};
  bool ended_ = false;
  bool user_scheduled_ = false;
};

PortCounters RunSeed(uint64_t seed, bool junk_in_window = false) {
  Scenario scenario(seed);
  scenario.junk_in_window = junk_in_window;
  if (junk_in_window) scenario.junk = 0.1;
  const Endpoints& ends = scenario.ends;
  Node a(scenario, ends);
  Node b(scenario, {ends.remote, ends.local, ends.remote_port, ends.local_port});
  a.SetPeer(b);
  b.SetPeer(a);
  b.Listen();
  if (scenario.rng.Chance(0.5))
    scenario.network.RunFor((scenario.rng.Chance(0.5) ? a : b).TimeToWrap());
  a.Connect();

  const bool done =
      scenario.network.RunUntil([&] { return a.done() && b.done(); }, junk_in_window ? 5min : 10h);
  if (!junk_in_window) {
    EXPECT_TRUE(done) << "errors " << a.error() << " and " << b.error();
    EXPECT_EQ(a.read(), b.total());
    EXPECT_EQ(b.read(), a.total());
  }
  if (scenario.faultless()) {
    EXPECT_EQ(scenario.counters[kTcpRetransSegs], 0);
  }

  scenario.faults = {};
  scenario.junk = scenario.outages = 0;
  a.CloseAll();
  b.CloseAll();
  scenario.network.RunFor(10min);
  EXPECT_EQ(a.connection_count() + b.connection_count(), 0);
  return scenario.counters;
}

TEST(TcpSimulation, EveryByteArrivesOnceInOrderAndNothingLeaks) {
  sim::ReportedCounters total;
  if (sim::ForEachSeed(1500, [&](uint64_t seed) { total += RunSeed(seed); }) < 500) return;
  sim::ExpectNonzero(total, {kTcpOutOfOrder, kTcpFastRecoveries, kTcpLossProbes, kTcpTimeouts,
                             kTcpWindowProbes, kTcpKeepAlives, kTcpChallengeAcks, kDropTcpChecksum,
                             kDropTcpHeader, kDropTcpSequence, kDropTcpAck, kDropTcpTimestamp});
}

TEST(TcpSimulation, JunkInTheWindowLeaksNoConnection) {
  sim::ForEachSeed(1000, [](uint64_t seed) { RunSeed(seed, true); });
}

}  // namespace
}  // namespace verbsd::tcp
