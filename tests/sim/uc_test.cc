#include "tests/harness/sim/script.h"

namespace verbsd::sim {
namespace {

using Uc = Connected<ScriptedTest<IBV_QPT_UC>>;

TEST_F(Uc, SendsAndWritesWithoutAcknowledgement) {
  b.PostReceive(0, {Host::Sge(0, 3 * kMtu)});
  Post(Operation::kSend, 3 * kMtu);
  Post(Operation::kWrite, 40 * kMtu, 8192);
  Run();
  EXPECT_THAT(SentBy(host_b), IsEmpty());
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, size_t{3} * kMtu));
  EXPECT_TRUE(Copied(8192, size_t{40} * kMtu));
}

TEST_F(Uc, AMessageThatLosesAPacketLeavesItsReceiveToTheNext) {
  for (uint32_t lost = 0; lost < 3; ++lost) {
    Lose(host_a, kPsn + 4 * lost + lost);
    b.PostReceive(lost, {Host::Sge(0, 3 * kMtu)});
    Post(Operation::kSend, 3 * kMtu);
    Post(Operation::kSend, 7);
    Run();
    ASSERT_EQ(b.received.size(), lost + 1);
    EXPECT_EQ(b.received.back().wr_id, lost);
    EXPECT_EQ(b.received.back().byte_len, 7);
  }
}

TEST_F(Uc, EveryPacketThatIsDiscardedIsCounted) {
  Lose(host_a, kPsn + 1);
  Post(Operation::kWrite, 5 * kMtu);
  Run();
  EXPECT_EQ(host_b.counters[PortCounter::kDropUcBrokenMessage], 3);

  Post(Operation::kSend, 3 * kMtu);
  Run();
  EXPECT_EQ(host_b.counters[PortCounter::kOutOfBuffer], 1);
  EXPECT_EQ(host_b.counters[PortCounter::kDropUcBrokenMessage], 3 + 2);
}

TEST_F(Uc, ABadRkeyDropsOnlyItsMessage) {
  Post(Operation::kWrite, 2 * kMtu, 0, Host::kBadKey);
  Run();
  EXPECT_TRUE(host_b.memory.bytes == initial_memory_b);
  Post(Operation::kWrite, 8);
  Run();
  EXPECT_TRUE(Copied(0, 8));
}

TEST_F(Uc, ASendErrorStopsOnlyTheSendQueue) {
  a.PostReceive(0, {});
  a.Post({}, {{Memory::kBase, 8, ToInteger(Host::kBadKey)}});
  Post(Operation::kWrite, 8);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR));
  EXPECT_EQ(a.qp->state(), IBV_QPS_SQE);
  EXPECT_THAT(a.received, IsEmpty());

  a.MoveTo(IBV_QPS_RTS);
  Post(Operation::kWrite, 8);
  Run();
  EXPECT_TRUE(Copied(0, 8));
}

}  // namespace
}  // namespace verbsd::sim
