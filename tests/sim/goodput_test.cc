#include <iostream>

#include "tests/harness/sim/flows.h"
#include "tests/harness/sim/tcp/flow.h"

// Goodput and fairness through a switch. Each test prints what it measured.
namespace verbsd::sim {
namespace {

using verbs::Operation;

Flows::Result Report(Flows::Result result) {
  std::cout << "share " << result.share << ", fairness " << result.fairness
            << ", dropped at the port " << result.dropped << "\n";
  return result;
}

struct IncastCase {
  const char* name;
  Operation operation;
  bool bulk_leg;
  bool marks;
};

class Incast : public testing::TestWithParam<IncastCase> {};
INSTANTIATE_TEST_SUITE_P(
    Each, Incast,
    testing::Values(IncastCase{"StandardWritesWithEcn", Operation::kWrite, false, true},
                    IncastCase{"StandardReadsWithEcn", Operation::kRead, false, true},
                    IncastCase{"BulkWritesWithEcn", Operation::kWrite, true, true},
                    IncastCase{"BulkWrites", Operation::kWrite, true, false},
                    IncastCase{"BulkReads", Operation::kRead, true, false}),
    [](const auto& test) { return test.param.name; });

TEST_P(Incast, SixtyFourSendersFillThePortAndShareIt) {
  Network network(1);
  Flows flows(network,
              {.senders = 64, .operation = GetParam().operation, .bulk_leg = GetParam().bulk_leg});
  if (GetParam().marks) {
    flows.port.ecn_kmin = 100'000;
    flows.port.ecn_kmax = 800'000;
  }
  const auto [share, fairness, dropped] = Report(flows.Measure(70ms, 80ms));
  EXPECT_GE(share, 0.9);
  EXPECT_GE(fairness, 0.95);
  EXPECT_EQ(dropped, 0);
}

// Go-back-N finds the limit only by losing packets, and each loss wastes those that follow it.
TEST(IncastWithoutEcn, StandardWritesDoNotCollapse) {
  Network network(1);
  Flows flows(network, {.senders = 64, .bulk_leg = false});
  const auto [share, fairness, dropped] = Report(flows.Measure(70ms, 80ms));
  EXPECT_GE(share, 0.8);
  EXPECT_GE(fairness, 0.95);
}

class BulkGoodput : public testing::TestWithParam<Operation> {
 protected:
  Network network{1};
};
using StandardGoodput = BulkGoodput;

const auto kOperations = testing::Values(Operation::kSend, Operation::kWrite, Operation::kRead);

std::string NameOf(const testing::TestParamInfo<Operation>& test) {
  if (test.param == Operation::kSend) return "Send";
  return test.param == Operation::kRead ? "Read" : "Write";
}

INSTANTIATE_TEST_SUITE_P(Each, BulkGoodput, kOperations, NameOf);
INSTANTIATE_TEST_SUITE_P(Each, StandardGoodput, kOperations, NameOf);

TEST_P(BulkGoodput, FillsALongPathThatLosesPackets) {
  network.latency = 10ms;
  network.faults.drop = 0.001;
  Flows flows(network, {.operation = GetParam(),
                        .message_size = 1 << 20,
                        .connection = {.timeout = 16, .rd_atomic = 128}});
  flows.port.bits_per_second = 1e9;
  EXPECT_GE(Report(flows.Measure(0s, 1500ms)).share, 0.7);
}

TEST_P(BulkGoodput, RetransmitsLittleMoreThanWhatIsLostAtAnySize) {
  for (const uint32_t size : {4 << 10, 64 << 10, 1 << 20}) {
    for (const int percent : {1, 5}) {
      Network lossy(1);
      lossy.faults.drop = percent / 100.0;
      Flows flows(lossy, {.operation = GetParam(),
                          .message_size = size,
                          .depth = 128,
                          .connection = {.rd_atomic = 128}});
      std::cout << size << " bytes, " << percent << "% loss: ";
      EXPECT_GE(Report(flows.Measure(5ms, size > 65536 ? 30ms : 10ms)).share, 0.9);
      EXPECT_LT(flows[PortCounter::kBulkRetransmittedPkts],
                flows[PortCounter::kBulkSentPkts] * (percent + 1) / 100);
    }
  }
}

TEST_P(BulkGoodput, RarelyMistakesReorderingForLoss) {
  network.faults.delay = 0.1;
  Flows flows(network, {.operation = GetParam()});
  EXPECT_GE(Report(flows.Measure(0s, 100ms)).share, 0.9);
  const uint64_t again =
      flows[PortCounter::kBulkRetransmittedPkts] + flows[PortCounter::kRetransmittedPkts];
  std::cout << again << " of " << flows[PortCounter::kBulkSentPkts] << " sent again\n";
  EXPECT_LT(again, flows[PortCounter::kBulkSentPkts] / 100);
}

// The longest pauses exceed the ACK timeout, so RC also retransmits beneath the bulk leg.
TEST_P(BulkGoodput, RecoversFromDescheduledWorkers) {
  ForEachSeed(3, [](uint64_t seed) {
    Network lossy(seed);
    Rng& rng = lossy.rng;
    lossy.faults.drop = rng.Between(0, 5) / 100.0;
    Flows flows(
        lossy,
        {.operation = GetParam(), .depth = 64, .connection = {.timeout = 12, .rd_atomic = 64}});
    for (int i = 0; i < 10; ++i) {
      const Duration pause = 1ms * rng.Between(1, 60);
      (rng.Chance(0.5) ? flows.receiver : flows.senders[0]).Deschedule(pause);
      lossy.RunFor(pause + 1us * rng.Between(100, 2000));
    }
    ASSERT_GE(flows.Measure(30ms, 10ms).share, 0.8);
  });
}

TEST_P(BulkGoodput, FourSendersShareAQueueThatIsSmallerThanTheirGrants) {
  Flows flows(network, {.senders = 4, .operation = GetParam()});
  flows.port.queue_bytes = 64'000;
  const auto [share, fairness, dropped] = Report(flows.Measure(0ms, 50ms));
  EXPECT_GE(share, 0.9);
  EXPECT_GE(fairness, 0.9);
  EXPECT_LT(dropped, flows[PortCounter::kBulkSentPkts] / 10);
}

TEST_P(BulkGoodput, LeavesTcpAThirdOfASmallQueue) {
  Flows flows(network, {.operation = GetParam()});
  flows.port.queue_bytes = 64'000;
  network.RunFor(5ms);
  const TcpFlow tcp(network, flows.port);
  const double ours = Report(flows.Measure(0ms, 100ms)).share;
  const double theirs = 8 * tcp.bytes_on_wire / 0.1 / flows.port.bits_per_second;
  std::cout << "TCP's share " << theirs << "\n";
  EXPECT_GE(theirs, 1.0 / 3);
  EXPECT_GE(ours, 1.0 / 3);
}

// Each loss wastes the 26 packets that the path holds, so go-back-N cannot exceed 0.79 here.
TEST_P(StandardGoodput, KeepsThePathFullAtOnePercentLoss) {
  network.faults.drop = 0.01;
  Flows flows(network, {.operation = GetParam(), .bulk_leg = false});
  EXPECT_GE(Report(flows.Measure(10ms, 100ms)).share, 0.6);
}

TEST_P(StandardGoodput, NeedsNoAckTimeoutAtTenPercentLoss) {
  network.faults.drop = 0.1;
  Flows flows(network,
              {.operation = GetParam(), .message_size = 256 << 10, .depth = 1, .bulk_leg = false});
  EXPECT_GT(Report(flows.Measure(0ms, 500ms)).share, 0.03);
  EXPECT_EQ(flows[PortCounter::kLocalAckTimeoutErr], 0);
}

}  // namespace
}  // namespace verbsd::sim
