#include "tests/harness/sim/iwarp_rig.h"
#include "tests/harness/sim/script.h"
#include "tests/harness/sim/workload.h"

// Direct transfers between two QPs that one worker runs, alone and mixed with packets.
namespace verbsd::sim {
namespace {

void Pair(Application& one, Application& other, double chance = 1) {
  one.local_peer = &other;
  other.local_peer = &one;
  one.direct_chance = other.direct_chance = chance;
}

// Returns how many WRs went directly.
uint64_t RunWorkloads(Network& network, CheckedHost& a, Application& on_a, CheckedHost& b,
                      Application& on_b, bool iwarp) {
  Pair(on_a, on_b, network.rng.Chance(0.5) ? 1 : 0.8);
  Workload there(a, on_a, b, on_b, 1024, iwarp), back(b, on_b, a, on_a, 1024, iwarp);
  for (int round = 0; round < 3; ++round) {
    for (Workload* workload : {&there, &back}) workload->PostSome(network.rng.Between(0, 20));
    EXPECT_TRUE(network.RunUntil([&] { return there.finished() && back.finished(); }));
  }
  network.RunFor(3s);
  EXPECT_TRUE(a.host.memory.bytes == a.expected && b.host.memory.bytes == b.expected);
  return a.host.counters[PortCounter::kLocalPkts] + b.host.counters[PortCounter::kLocalPkts];
}

TEST(DirectSimulation, EveryRoceRequestCompletesOnceInOrderWithExactData) {
  uint64_t direct = 0;
  const uint64_t seeds = ForEachSeed(100, [&](uint64_t seed) {
    Network network(seed);
    network.faults = {.drop = seed % 2 == 0 ? 0.05 : 0, .duplicate = 0.05};
    CheckedHost a(network, kAddressA), b(network, kAddressB);
    Endpoint& on_a = a.host.AddEndpoint();
    Endpoint& on_b = b.host.AddEndpoint();
    Connect(on_a, on_b);
    direct += RunWorkloads(network, a, on_a, b, on_b, false);
  });
  EXPECT_GT(direct, 10 * seeds);
}

TEST(DirectSimulation, EveryIwarpRequestCompletesOnceInOrderWithExactData) {
  uint64_t direct = 0;
  const uint64_t seeds = ForEachSeed(100, [&](uint64_t seed) {
    Network network(seed);
    CheckedHost a(network, kAddressA), b(network, kAddressB);
    IwarpPair pair(a.host, b.host);
    pair.Connect();
    direct += RunWorkloads(network, a, pair.a, b, pair.b, true);
  });
  EXPECT_GT(direct, 5 * seeds);
}

class Direct : public ScriptedTest<IBV_QPT_RC> {
  void SetUp() override {
    Connect(a, b);
    Pair(a, b);
  }
};

TEST_F(Direct, NoOperationNeedsAPacket) {
  b.PostReceive(0, {Host::Sge(0, 300'000)});
  b.PostReceive(1, {});
  Post(Operation::kSend, 300'000);
  Post(Operation::kWriteWithImmediate, 300'000, 300'000);
  Post(Operation::kRead, 300'000, 600'000);
  Post(Operation::kFetchAdd, 8, 1'000'000);
  Run();
  EXPECT_EQ(Statuses(a.sent), std::vector(4, IBV_WC_SUCCESS));
  EXPECT_EQ(Statuses(b.received), std::vector(2, IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, 900'000));
  EXPECT_THAT(network.log, IsEmpty());
}

TEST_F(Direct, OnlyTheSendThatFindsNoReceiveBecomesPackets) {
  Post(Operation::kSend, 8);
  Post(Operation::kWrite, 8, 8);
  network.RunFor(1ms);
  EXPECT_FALSE(Copied(8, 8));
  b.PostReceive(0, {Host::Sge(0, 8)});
  Run();
  EXPECT_TRUE(Copied(0, 16));
  EXPECT_THAT(OpcodesFrom(host_a), testing::Each(Opcode::kSendOnly));
}

TEST_F(Direct, SqdFinishesAMessageThatIsHalfCopied) {
  Post(Operation::kWrite, 300'000);
  Post(Operation::kWrite, 8, 300'000);
  network.RunFor(2us);
  a.Modify({.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
           IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY);
  ASSERT_TRUE(network.RunUntil([&] { return !a.events.empty(); }));
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, 300'000));
}

TEST(DirectOnIwarp, ACloseFinishesAMessageThatIsHalfCopied) {
  Network network(1);
  Host a(network, kAddressA), b(network, kAddressB);
  IwarpPair pair(a, b);
  pair.Connect();
  network.RunFor(1s);
  Pair(pair.a, pair.b);
  pair.a.PostRdma(Operation::kWrite, 300'000, IBV_SEND_SIGNALED);
  network.RunFor(2us);
  pair.a.qp.Close();
  network.RunFor(5s);
  EXPECT_THAT(Statuses(pair.a.sent), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_TRUE(
      std::ranges::equal(a.memory.At(Memory::kBase, 300'000), b.memory.At(Memory::kBase, 300'000)));
}

TEST_F(Direct, ABadKeyIsReportedAsOnTheWire) {
  Post(Operation::kWrite, 8, 0, Host::kBadKey);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_REM_ACCESS_ERR));
  EXPECT_THAT(b.events, ElementsAre(IBV_EVENT_QP_ACCESS_ERR));
  EXPECT_EQ(host_b.memory.bytes, initial_memory_b);
}

TEST_F(Direct, AFaultInTheMiddleOfAMessageIsReportedAsOnTheWire) {
  host_b.memory.unmapped_from = Memory::kBase + 200'000;
  b.PostReceive(0, {Host::Sge(0, 300'000)});
  Post(Operation::kSend, 300'000);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_REM_OP_ERR));
  EXPECT_THAT(Statuses(b.received), ElementsAre(IBV_WC_LOC_PROT_ERR));
}

TEST_F(Direct, AnAtomicWhoseResultIsLostRunsOnlyOnce) {
  host_a.memory.unmapped_from = Memory::kBase;
  Post(Operation::kFetchAdd, 8);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_LOC_PROT_ERR));
  EXPECT_EQ(host_b.counters[PortCounter::kRxAtomicRequests], 1);
}

}  // namespace
}  // namespace verbsd::sim
