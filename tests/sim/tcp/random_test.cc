#include <algorithm>
#include <array>
#include <cerrno>
#include <set>

#include "tests/harness/sim/host.h"
#include "tests/harness/sim/tcp/script.h"

// Two stacks on a network that misbehaves by seed.
namespace verbsd::tcp {
namespace {

using sim::Dice;

template <typename T>
T OneOf(Dice& dice, std::initializer_list<T> choices) {
  return choices.begin()[dice.Bits() % choices.size()];
}

// The chances that a seed gives the network and the two users.
struct World {
  explicit World(uint64_t seed) : network(seed) {
    if (dice.Chance(0.85)) {
      faults = {.drop = OneOf(dice, {0.0, 0.005, 0.02, 0.15}),
                .repeat = OneOf(dice, {0.0, 0.05}),
                .corrupt = OneOf(dice, {0.0, 0.01}),
                .delay = OneOf(dice, {0.0, 0.02, 0.3}),
                .longest_delay = OneOf<Duration>(dice, {50us, 5ms, 500ms})};
      blackouts = OneOf(dice, {0.0, 0.003});
      junk = OneOf(dice, {0.0, 0.05});
    }
    if (dice.Chance(0.5)) {
      ends.local = {{0x20, 0x01, 0x0d, 0xb8, 1}};
      ends.remote = {{0x20, 0x01, 0x0d, 0xb8, 2}};
    }
  }

  bool faultless() const {
    return faults.drop + faults.repeat + faults.corrupt + faults.delay + blackouts + junk == 0;
  }

  sim::Network network;
  Dice& dice = network.dice;
  sim::Faults& faults = network.faults;
  double blackouts = 0;
  double junk = 0;
  // Junk lands in the window, as from someone who sees the traffic, so the data may be anything.
  bool hostile = false;
  Time dark_until{};
  // Options that something on the path takes off the SYN.
  bool strip_sack = dice.Chance(0.2);
  bool strip_timestamps = dice.Chance(0.2);
  bool strip_scale = dice.Chance(0.2);
  size_t mtu = OneOf(dice, {1280, 1500, 4200});
  Endpoints ends{sim::kAddressA, sim::kAddressB, 4000, 5000};
  PortCounters counters;
};

// A stack, and a user that writes records and reads by fits and starts.
class Node final : IpLayer, Observer {
 public:
  Node(World& world, const Endpoints& ends) : world_(world), dice_(world.dice), ends_(ends) {
    settings_.send_buffer = OneOf(dice_, {1, 20000, 512 << 10});
    settings_.receive_buffer = OneOf(dice_, {700, 20000, 100000, 512 << 10});
    // Nobody gives up, so only a fault can stop a transfer.
    settings_.handshake_timeout = settings_.user_timeout = settings_.linger = 100h;
    settings_.keep_alive_probes = world.hostile ? 3 : 1000;
    if (world.hostile)
      settings_.handshake_timeout = settings_.user_timeout = settings_.linger = 99s;
    for (auto& stack : stacks_) {
      stack.emplace(static_cast<IpLayer&>(*this), world.counters, secret_, settings_);
    }
  }

  void Face(Node& peer) { peer_ = &peer; }
  void Listen() {
    listener_ = stack().Listen(ends_.local, ends_.local_port, 4);
    listener_->set_observer(this);
  }
  void Connect() {
    socket_ = stack().Connect(now(), ends_);
    socket_->set_observer(this);
    Poke();
  }
  void Leave() {
    listener_.reset();
    socket_.reset();
    Poke();
  }

  // When to connect so that the first sequence number is just short of wrapping.
  Duration TimeToWrap() {
    const auto hash = static_cast<uint32_t>(SipHash(secret_, AsBytes(ends_)));
    return (0U - hash - dice_.Between(0, 20000)) * 4us;
  }

  bool done() const { return ended_ && written_ == total_; }
  uint64_t total() const { return total_; }
  uint64_t read() const { return read_; }
  int error() const { return socket_ ? socket_->error() : 0; }
  size_t connection_count() { return stack().connection_count(); }

 private:
  Time now() const { return world_.network.now(); }
  Stack& stack() { return *stacks_[current_]; }

  // What arrives within a few microseconds makes one burst.
  void Poke() {
    if (std::exchange(poked_, true)) return;
    world_.network.After(Duration(dice_.Between(0, 5000)), [this] {
      stack().OnTimer(now());
      stack().Transmit(now(), dice_.Between(1, 64));
      poked_ = false;
      if (stack().has_output()) Poke();
      if (stack().deadline() >= alarm_ && alarm_ > now()) return;
      alarm_ = stack().deadline();
      if (alarm_ != kNever) world_.network.At(alarm_, [this] { Poke(); });
    });
  }

  // The user acts only when it is told to, so a missed notice stalls the test.
  void OnReady() override {
    if (std::exchange(user_due_, true)) return;
    const Duration pause = dice_.Chance(dawdling_) ? dice_.Between(1, 2000) * 1ms : 1us;
    world_.network.After(pause, [this] {
      user_due_ = false;
      if (listener_ && !socket_) Accept();
      if (socket_) ReadAndWrite();
      Poke();
    });
  }

  // As a daemon does, it then hands the connection to another thread's stack.
  void Accept() {
    socket_ = listener_->Accept();
    if (!socket_) return;
    listener_.reset();
    socket_->set_observer(this);
    current_ = 1;
    stack().Adopt(*socket_);
  }

  void ReadAndWrite() {
    Buffer bytes(dice_.Between(1, 30000));
    bytes.resize(socket_->Read(bytes));
    if (!world_.hostile) {
      ASSERT_TRUE(bytes == Pattern(read_, bytes.size())) << "at " << read_;
    }
    read_ += bytes.size();
    ended_ |= socket_->connection().peer_has_closed() && socket_->connection().readable() == 0;
    if (!bytes.empty()) OnReady();

    while (written_ < total_) {
      const uint32_t most = OneOf(dice_, {40U, 600U, 5000U});
      const size_t size =
          std::min<size_t>({dice_.Between(1, most), socket_->segment_size(), total_ - written_});
      const size_t taken = socket_->Write(Pattern(written_, size));
      if (taken == 0) return;
      ASSERT_EQ(taken, size);
      record_ends_.insert(written_ += size);
      if (dice_.Chance(0.05)) return OnReady();
    }
    socket_->Shutdown();
  }

  size_t mtu() const override { return world_.mtu; }

  MutableBytes Reserve(size_t size) override {
    EXPECT_LE(size, mtu());
    building_.resize(size);
    return building_;
  }

  void Commit(const wire::IpAddress&) override {
    Endpoints ends;
    Segment segment;
    ASSERT_FALSE(ParseSegment(building_, ends, segment));
    if (segment.has(kSyn)) {
      iss_ = segment.seq;
      if (world_.strip_sack) segment.sack_permitted = false;
      if (world_.strip_timestamps) segment.timestamps.reset();
      if (world_.strip_scale) segment.window_scale.reset();
    }
    CheckAlignment(segment);
    if (dice_.Chance(world_.junk)) Carry(JunkLike(ends, segment));
    Carry(DatagramTo(ends, segment, segment.payload));
  }

  // Only a peer's small window may divide a record.
  void CheckAlignment(const Segment& segment) {
    if (segment.payload.empty() || peer_->settings_.receive_buffer < 512 << 10 || world_.hostile ||
        peer_->dawdling_ > 0 || world_.strip_scale) {
      return;
    }
    const uint32_t offset = segment.seq - iss_ - 1;
    EXPECT_TRUE(record_ends_.contains(offset) &&
                record_ends_.contains(offset + segment.payload.size()))
        << "at " << offset;
  }

  Buffer JunkLike(const Endpoints& ends, Segment segment) {
    const auto nudge = [&] { return dice_.Chance(0.3) ? 0 : dice_.Between(0, 8000) - 4000; };
    const uint32_t far = dice_.Between(1U << 24, 255U << 24);
    if (dice_.Chance(0.3)) segment.flags = static_cast<uint8_t>(dice_.Bits());
    segment.window = static_cast<uint16_t>(dice_.Bits() >> dice_.Between(46, 63));
    if (world_.hostile) {
      if (dice_.Chance(0.9)) segment.flags &= ~kRst;
      segment.seq += nudge();
      segment.ack += nudge();
    } else if (segment.has(kSyn) && !segment.has(kAck)) {
      segment.flags |= kFin;  // Or it would be a connection of its own.
    } else {
      segment.seq += far;
      segment.ack += far;
    }
    while (segment.options_size() + 12 <= kMaxOptionsSize && dice_.Chance(0.5)) {
      segment.sack.push_back({segment.ack + nudge(), segment.ack + nudge()});
    }
    return DatagramTo(ends, segment, Buffer(dice_.Between(0, 1) * dice_.Between(0, 1000), 0xbd));
  }

  void Carry(Buffer datagram) {
    const sim::Faults& faults = world_.faults;
    if (dice_.Chance(world_.blackouts)) world_.dark_until = now() + dice_.Between(1, 5000) * 1ms;
    if (now() < world_.dark_until || dice_.Chance(faults.drop)) return;
    if (dice_.Chance(faults.corrupt)) {
      datagram[dice_.Bits() % datagram.size()] ^= static_cast<uint8_t>(1 << dice_.Between(0, 7));
    }
    for (int copies = dice_.Chance(faults.repeat) ? 2 : 1; copies > 0; --copies) {
      Duration delay = sim::Network::kLatency;
      if (dice_.Chance(faults.delay))
        delay += Duration(dice_.Bits() % faults.longest_delay.count());
      world_.network.After(delay, [peer = peer_, datagram] {
        peer->stack().Receive(peer->now(), datagram);
        peer->Poke();
      });
    }
  }

  World& world_;
  Dice& dice_;
  Endpoints ends_;
  Node* peer_ = nullptr;
  SipKey secret_{dice_.Bits(), dice_.Bits()};
  Settings settings_;
  std::array<std::optional<Stack>, 2> stacks_;
  size_t current_ = 0;
  std::unique_ptr<Listener> listener_;
  std::unique_ptr<Socket> socket_;
  Buffer building_;
  uint32_t iss_ = 0;
  bool poked_ = false;
  Time alarm_ = kNever;

  double dawdling_ = OneOf(dice_, {0.0, 0.0, 0.1});
  uint64_t total_ = dice_.Between(0, OneOf(dice_, {100U, 30000U, 300000U}));
  uint64_t written_ = 0;
  uint64_t read_ = 0;
  std::set<uint64_t> record_ends_{0};
  bool ended_ = false;
  bool user_due_ = false;
};

PortCounters RunSeed(uint64_t seed, bool hostile = false) {
  World world(seed);
  world.hostile = hostile;
  if (hostile) world.junk = 0.1;
  const Endpoints& ends = world.ends;
  Node a(world, ends);
  Node b(world, {ends.remote, ends.local, ends.remote_port, ends.local_port});
  a.Face(b);
  b.Face(a);
  b.Listen();
  if (world.dice.Chance(0.5)) world.network.RunFor((world.dice.Chance(0.5) ? a : b).TimeToWrap());
  a.Connect();

  const bool done =
      world.network.RunUntil([&] { return a.done() && b.done(); }, hostile ? 5min : 10h);
  if (!hostile) {
    EXPECT_TRUE(done) << "errors " << a.error() << " and " << b.error();
    EXPECT_EQ(a.read(), b.total());
    EXPECT_EQ(b.read(), a.total());
  }
  if (world.faultless()) {
    EXPECT_EQ(world.counters[kTcpRetransSegs], 0);
  }

  world.faults = {};
  world.junk = world.blackouts = 0;
  a.Leave();
  b.Leave();
  world.network.RunFor(10min);
  EXPECT_EQ(a.connection_count() + b.connection_count(), 0);
  return world.counters;
}

TEST(TcpSimulation, EveryByteArrivesOnceInOrderAndNothingIsLeft) {
  sim::ReportedCounters total;
  const std::vector<uint64_t> seeds = sim::Seeds(1500);
  for (const uint64_t seed : seeds) {
    total += RunSeed(seed);
    ASSERT_FALSE(HasFailure()) << "repeat it with VERBSD_SIM_SEEDS=" << seed;
  }
  if (seeds.size() < 500) return;
  for (const PortCounter path :
       {kTcpOutOfOrder, kTcpFastRecoveries, kTcpLossProbes, kTcpTimeouts, kTcpWindowProbes,
        kTcpKeepAlives, kTcpChallengeAcks, kDropTcpChecksum, kDropTcpHeader, kDropTcpSequence,
        kDropTcpAck, kDropTcpTimestamp}) {
    EXPECT_GT(total[path], 0) << kPortCounterInfo[static_cast<size_t>(path)].name
                              << " was never reached";
  }
}

TEST(TcpSimulation, JunkInTheWindowLeavesNothingBehind) {
  for (const uint64_t seed : sim::Seeds(1000)) {
    RunSeed(seed, true);
    ASSERT_FALSE(HasFailure()) << "repeat it with VERBSD_SIM_SEEDS=" << seed;
  }
}

}  // namespace
}  // namespace verbsd::tcp
