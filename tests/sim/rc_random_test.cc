#include <algorithm>
#include <deque>

#include <gtest/gtest.h>

#include "tests/harness/sim/workload.h"

// Random RC traffic in both directions on several QPs, with network faults chosen by a seed.
namespace verbsd::sim {
namespace {

Faults RandomFaults(Rng& rng) {
  const auto maybe = [&](uint32_t most_percent) {
    return rng.Chance(0.6) ? rng.Between(0, most_percent * 10) / 1000.0 : 0;
  };
  return {.drop = maybe(6),
          .duplicate = maybe(10),
          .corrupt = maybe(2),
          .delay = maybe(10),
          .max_delay = rng.Chance(0.2) ? 30ms : 200us};
}

// Returns the counters of both hosts.
PortCounters RunRcSeed(uint64_t seed, bool bulk_leg = false) {
  Network network(seed);
  Rng& rng = network.rng;
  const bool ipv6 = rng.Chance(0.3);
  CheckedHost a(network, AddressOf(1, ipv6));
  CheckedHost b(network, AddressOf(2, ipv6));
  a.host.window_capacity = b.host.window_capacity = rng.Between(32, 384);
  // A always offers the bulk leg, even if B does not support it.
  for (CheckedHost* side : {&a, &b}) {
    if (bulk_leg || side == &a) side->host.bulk_pool.emplace(rng.Chance(0.3) ? 16 : 16384);
    side->host.equal_sizes = rng.Chance(0.5);
    if (rng.Chance(0.7)) continue;
    network.PortTo(side->host.address) = {.queue_bytes = rng.Between(50'000, 500'000),
                                          .ecn_kmin = 10'000,
                                          .ecn_kmax = rng.Between(20'000, 1'000'000)};
  }

  std::deque<Workload> workloads;
  for (uint32_t qps = rng.Between(1, 3); qps > 0; --qps) {
    Endpoint& on_a = a.host.AddEndpoint();
    Endpoint& on_b = b.host.AddEndpoint();
    const Connection connection{.mtu = static_cast<ibv_mtu>(rng.Between(IBV_MTU_256, IBV_MTU_4096)),
                                .psn = rng.Chance(0.5) ? wire::kPsnMask - rng.Between(0, 100)
                                                       : rng.Between(0, wire::kPsnMask),
                                .rd_atomic = static_cast<uint8_t>(rng.Between(1, 20))};
    Connect(on_a, on_b, connection);
    workloads.emplace_back(a, on_a, b, on_b, verbs::MtuBytes(connection.mtu));
    workloads.emplace_back(b, on_b, a, on_a, verbs::MtuBytes(connection.mtu));
  }

  if (bulk_leg) {
    for (Workload& workload : workloads) workload.long_chance = 0.2;
  }

  // The phases are faults of every kind, an outage that the retries just cover, and no faults.
  const std::array<Faults, 3> phases{RandomFaults(rng), {.drop = rng.Chance(0.3) ? 1.0 : 0.0}, {}};
  for (const Faults& faults : phases) {
    network.faults = faults;
    for (Workload& workload : workloads) workload.PostSome(rng.Between(0, 25));
    if (faults.drop == 1.0) {
      network.RunFor(400ms);
    } else {
      EXPECT_TRUE(network.RunUntil([&] {
        return std::ranges::all_of(workloads, &Workload::finished);
      })) << "traffic stopped";
    }
  }
  network.RunFor(3s);  // Late duplicates must change nothing.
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

void RunRcSeeds(uint64_t usual, bool bulk_leg, std::initializer_list<PortCounter> rare) {
  PortCounters total;
  const auto run = [&](uint64_t seed) { total += RunRcSeed(seed, bulk_leg); };
  if (ForEachSeed(usual, run) >= 100) ExpectNonzero(total, rare);
}

TEST(RcSimulation, EveryRequestCompletesOnceInOrderWithExactData) {
  using enum PortCounter;
  RunRcSeeds(600, false,
             {kDuplicateRequest, kOutOfSequence, kPacketSeqErr, kImpliedNakSeqErr,
              kLocalAckTimeoutErr, kRnrNakRetryErr, kDropBadIcrc, kDropStaleResponse,
              kRoceAdpRetrans, kRpCnpHandled, kDropBulkRefused});
}

TEST(RcSimulation, EveryRequestCompletesOnceInOrderWithExactDataOnTheBulkLeg) {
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
