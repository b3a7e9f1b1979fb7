#include <algorithm>
#include <deque>

#include <gtest/gtest.h>

#include "tests/harness/sim/workload.h"

// Random RC traffic, both ways on several QPs, over a network that misbehaves by seed.
namespace verbsd::sim {
namespace {

Faults RandomFaults(Dice& dice) {
  const auto maybe = [&](uint32_t most_percent) {
    return dice.Chance(0.6) ? dice.Between(0, most_percent * 10) / 1000.0 : 0;
  };
  return {.drop = maybe(6),
          .repeat = maybe(10),
          .corrupt = maybe(2),
          .delay = maybe(10),
          .longest_delay = dice.Chance(0.2) ? 30ms : 200us};
}

// Returns what was counted, so that the test can show that it reached the rare paths.
PortCounters RunRcSeed(uint64_t seed, bool bulk_leg = false) {
  Network network(seed);
  Dice& dice = network.dice;
  const bool ipv6 = dice.Chance(0.3);
  Side a(network,
         ipv6 ? wire::IpAddress{{0xfd, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1}} : kAddressA);
  Side b(network,
         ipv6 ? wire::IpAddress{{0xfd, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2}} : kAddressB);
  a.host.window_capacity = b.host.window_capacity = dice.Between(32, 384);
  // Without the leg, one end still offers it.
  for (Side* side : {&a, &b}) {
    if (bulk_leg || side == &a) side->host.bulk_pool.emplace(dice.Chance(0.3) ? 16 : 16384);
    if (dice.Chance(0.7)) continue;
    network.PortTo(side->host.address) = {.queue_bytes = dice.Between(50'000, 500'000),
                                          .mark_from = 10'000,
                                          .mark_all_from = dice.Between(20'000, 1'000'000)};
  }

  std::deque<Stream> streams;
  for (uint32_t qps = dice.Between(1, 3); qps > 0; --qps) {
    Endpoint& on_a = a.host.AddEndpoint();
    Endpoint& on_b = b.host.AddEndpoint();
    const Connection connection{
        .mtu = static_cast<ibv_mtu>(dice.Between(IBV_MTU_256, IBV_MTU_4096)),
        .psn = dice.Chance(0.5) ? wire::kPsnMask - dice.Between(0, 100)
                                : dice.Between(0, wire::kPsnMask),
        .reads = static_cast<uint8_t>(dice.Between(1, 20))};
    Connect(on_a, on_b, connection);
    streams.emplace_back(a, on_a, b, on_b, verbs::MtuBytes(connection.mtu));
    streams.emplace_back(b, on_b, a, on_a, verbs::MtuBytes(connection.mtu));
  }

  if (bulk_leg) {
    for (Stream& stream : streams) stream.long_chance = 0.2;
  }

  // Faults of every kind, then a blackout that the retries just cover, then a clean network.
  const std::array<Faults, 3> phases{
      RandomFaults(dice), {.drop = dice.Chance(0.3) ? 1.0 : 0.0}, {}};
  for (const Faults& faults : phases) {
    network.faults = faults;
    for (Stream& stream : streams) stream.PostSome(dice.Between(0, 25));
    if (faults.drop == 1.0) {
      network.RunFor(400ms);
    } else {
      EXPECT_TRUE(network.RunUntil([&] { return std::ranges::all_of(streams, &Stream::finished); }))
          << "traffic stopped";
    }
  }
  network.RunFor(3s);  // Late repeats must change nothing.
  EXPECT_EQ(a.host.bulk_pool->in_use(), 0);
  const auto on_leg = [](auto& sent) {
    return sent.packet.service == wire::Service::kBulk &&
           sent.packet.opcode != wire::Opcode::kBulkOffer;
  };
  EXPECT_TRUE(bulk_leg || std::ranges::none_of(network.log, on_leg));
  EXPECT_TRUE(a.host.memory.bytes == a.expected);
  EXPECT_TRUE(b.host.memory.bytes == b.expected);
  return a.host.counters += b.host.counters;
}

void RunRcSeeds(uint64_t usual, bool bulk_leg, std::initializer_list<PortCounter> paths) {
  PortCounters total;
  const std::vector<uint64_t> seeds = Seeds(usual);
  for (const uint64_t seed : seeds) {
    total += RunRcSeed(seed, bulk_leg);
    ASSERT_FALSE(testing::Test::HasFailure()) << "repeat it with VERBSD_SIM_SEEDS=" << seed;
  }
  if (seeds.size() < 100) return;
  for (const PortCounter path : paths) {
    EXPECT_GT(total[path], 0) << kPortCounterInfo[static_cast<size_t>(path)].name
                              << " was never reached";
  }
}

TEST(RcSimulation, EveryRequestCompletesOnceInOrderWithExactData) {
  using enum PortCounter;
  RunRcSeeds(600, false,
             {kDuplicateRequest, kOutOfSequence, kPacketSeqErr, kImpliedNakSeqErr,
              kLocalAckTimeoutErr, kRnrNakRetryErr, kDropBadIcrc, kDropStaleResponse,
              kRoceAdpRetrans, kRpCnpHandled, kDropBulkRefused});
}

TEST(RcSimulation, AndSoItDoesOnTheBulkLeg) {
  using enum PortCounter;
  RunRcSeeds(
      300, true,
      {kBulkRetransmittedPkts, kBulkPlacedPkts, kBulkHeldPkts, kBulkDuplicatePkts, kBulkProbes,
       kBulkResyncs, kDropBulkNoRoom, kLocalAckTimeoutErr, kRnrNakRetryErr, kRpCnpHandled});
}

TEST(RcSimulation, ASeedAlwaysRunsTheSameWay) {
  const auto values = [](const PortCounters& counters) {
    std::vector<uint64_t> all;
    counters.ForEach([&](const CounterInfo&, uint64_t value) { all.push_back(value); });
    return all;
  };
  EXPECT_EQ(values(RunRcSeed(7)), values(RunRcSeed(7)));
  EXPECT_NE(values(RunRcSeed(7)), values(RunRcSeed(8)));
}

}  // namespace
}  // namespace verbsd::sim
