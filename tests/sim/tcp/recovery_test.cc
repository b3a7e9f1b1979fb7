#include <cerrno>

#include <gmock/gmock.h>

#include "tests/harness/sim/tcp/script.h"

// Tests of TCP's congestion control and loss recovery.
namespace verbsd::tcp {
namespace {

using testing::EndsWith;
using TcpRecovery = TcpScript;

size_t DataSegments(const std::string& sent) { return std::ranges::count(sent, ':'); }

TEST_F(TcpRecovery, SlowStartDoublesFromTenSegmentsAndRestartsAfterIdling) {
  Establish();
  EXPECT_EQ(DataSegments(Write(30000)), 10);
  EXPECT_EQ(DataSegments(Receive({.ack = 5001})), 10);
  EXPECT_EQ(DataSegments(Receive({.ack = 10001})), 10);
  Receive({.ack = 30001});
  Wait(1s);
  EXPECT_EQ(DataSegments(Write(30000)), 10);
}

TEST_F(TcpRecovery, AWindowThatIsNotUsedDoesNotGrow) {
  Establish();
  for (Seq ack = 2001; ack < 20000; ack += 2000) {
    Write(2000);
    Receive({.ack = ack});
  }
  EXPECT_EQ(DataSegments(Write(30000)), 10);
}

TEST_F(TcpRecovery, ThreeSackedSegmentsStartARecoveryThatHalvesTheWindow) {
  Establish();
  Write(40000);
  EXPECT_EQ(Receive({.sack = {{1001, 2001}}}), ". 10001:11001 ack 1") << "limited transmit";
  EXPECT_EQ(Receive({.sack = {{1001, 3001}}}), ". 11001:12001 ack 1");
  EXPECT_EQ(Receive({.sack = {{1001, 4001}}}), ". 1:1001 ack 1");
  EXPECT_EQ(Receive({.sack = {{1001, 8001}}}), "");
  EXPECT_EQ(Receive({.sack = {{1001, 9001}}}), ". 12001:13001 ack 1");
  EXPECT_EQ(DataSegments(Receive({.ack = 13001})), 5);
  EXPECT_EQ(DataSegments(Receive({.ack = 18001})), 6) << "then one more each round trip";
  EXPECT_EQ(DataSegments(Receive({.ack = 24001})), 7);
  EXPECT_EQ(counters_[kTcpFastRecoveries], 1);
  EXPECT_EQ(counters_[kTcpRetransSegs], 1);
}

TEST_F(TcpRecovery, SeveralGapsAreFilledInOneRoundTrip) {
  Establish();
  Write(10000);
  EXPECT_EQ(Receive({.sack = {{5001, 10001}, {3001, 4001}, {1001, 2001}}}),
            ". 1:1001 ack 1, . 2001:3001 ack 1, . 4001:5001 ack 1");
  EXPECT_EQ(Receive({.ack = 2001, .sack = {{5001, 10001}, {3001, 4001}}}), "");
  EXPECT_EQ(counters_[kTcpFastRecoveries], 1);
}

TEST_F(TcpRecovery, SlightReorderingAndInvalidSackBlocksCauseNoRetransmission) {
  Establish();
  Write(5000);
  EXPECT_EQ(Receive({.sack = {{1001, 3001}}}), "");
  EXPECT_EQ(Receive({.sack = {{1001, 6001}, {5001, 1001}, {3500, 4500}}}), "");
  EXPECT_EQ(Receive({.ack = 5001}), "");
  EXPECT_EQ(Wait(1s), "");
}

TEST_F(TcpRecovery, ALostRetransmissionIsSentAgainAndHalvesTheWindowAgain) {
  Establish();
  Write(20000);
  EXPECT_EQ(DataSegments(Receive({.sack = {{1001, 10001}}})), 5);
  EXPECT_EQ(Receive({.sack = {{1001, 11001}}}), ". 1:1001 ack 1");
  EXPECT_EQ(DataSegments(Receive({.ack = 14001})), 2);
  EXPECT_EQ(counters_[kTcpTimeouts], 0);
}

TEST_F(TcpRecovery, WithoutSackDuplicateAndPartialAcksShowTheLosses) {
  syn_options_.sack = false;
  Establish();
  Write(10000);
  EXPECT_EQ(Receive({}) + Receive({}), "");
  EXPECT_EQ(Receive({.size = 1}), "") << "data makes it no duplicate";
  EXPECT_EQ(Receive({.seq = 2}), ". 1:1001 ack 2");
  EXPECT_EQ(Receive({.seq = 2, .ack = 4001}), ". 4001:5001 ack 2");
  EXPECT_EQ(Receive({.seq = 2, .ack = 10001}), "");
  EXPECT_EQ(DataSegments(Write(10000)), 5);
}

TEST_F(TcpRecovery, AProbeFindsALostTail) {
  Establish();
  Write(3000);
  EXPECT_EQ(Wait(2ms), "P. 2001:3001 ack 1");
  EXPECT_EQ(Receive({.sack = {{2001, 3001}}}), ". 1:1001 ack 1, . 1001:2001 ack 1");
  EXPECT_EQ(counters_[kTcpLossProbes], 1);
  EXPECT_EQ(counters_[kTcpTimeouts], 0);
}

TEST_F(TcpRecovery, AGapNearTheTailIsFilledAfterAPause) {
  Establish();
  Write(2000);
  EXPECT_EQ(Receive({.sack = {{1001, 2001}}}), "");
  EXPECT_EQ(Wait(2ms), ". 1:1001 ack 1");
}

TEST_F(TcpRecovery, AProbeThatRepairedALossHalvesTheWindow) {
  Establish();
  Write(2000);
  Wait(2ms);
  Receive({.ack = 2001});
  Write(1000);
  Receive({.ack = 3001});
  EXPECT_EQ(DataSegments(Write(20000)), 5);
}

TEST_F(TcpRecovery, ASpuriousProbeDoesNotHalveTheWindow) {
  Establish();
  Write(2000);
  Wait(2ms);
  Receive({.ack = 2001, .sack = {{1001, 2001}}});
  Write(1000);
  Receive({.ack = 3001});
  EXPECT_EQ(DataSegments(Write(20000)), 10);
}

TEST_F(TcpRecovery, TheTimerBacksOffAndGivesUp) {
  syn_options_.sack = false;
  Establish();
  Write(3000);
  for (Duration rto = 200ms; rto < 30s; rto *= 2) {
    EXPECT_EQ(Wait(rto - 1ns), "");
    EXPECT_EQ(Wait(1ns), ". 1:1001 ack 1");
  }
  EXPECT_EQ(counters_[kTcpTimeouts], 8);
  EXPECT_EQ(Wait(50s), "R. 3001 ack 1");
  EXPECT_EQ(socket_->error(), ETIMEDOUT);
}

TEST_F(TcpRecovery, ATimeoutEntersSlowStartAndClearsTheScoreboard) {
  Establish();
  Write(4000);
  Receive({.sack = {{1001, 4001}}});
  EXPECT_THAT(Wait(200ms), EndsWith(". 1:1001 ack 1"));
  EXPECT_EQ(Receive({.ack = 1001}), ". 1001:2001 ack 1, . 2001:3001 ack 1");
}

TEST_F(TcpRecovery, ARetransmissionKeepsItsSegmentBoundaries) {
  syn_options_.sack = false;
  Establish();
  Write(300);
  Write(200);
  EXPECT_EQ(Wait(200ms), ". 1:301 ack 1, P. 301:501 ack 1");
  Receive({.ack = 101});
  EXPECT_EQ(Wait(400ms), ". 101:301 ack 1, P. 301:501 ack 1");
}

TEST_F(TcpRecovery, ARetransmissionGivesAnRttSampleOnlyWithTimestamps) {
  syn_options_.sack = false;
  for (const std::optional<uint32_t> stamp : {std::optional<uint32_t>(), std::optional(1U)}) {
    ++ends_.local_port;
    written_ = 0;
    Establish(60000, stamp);
    Write(10);
    Wait(200ms);
    Receive({.ack = 11, .timestamp = stamp});
    Write(10);
    EXPECT_EQ(Wait(200ms), stamp ? "P. 11:21 ack 1" : "");
    socket_->Abort();
    Sent();
  }
}

TEST(TcpRto, FollowsTheRoundTripTime) {
  Rto rto;
  rto.OnSample(800ms);
  EXPECT_EQ(rto.value(), 800ms + 4 * 400ms);
  rto.OnSample(1600ms);
  EXPECT_EQ(rto.value(), 900ms + 4 * 500ms);
  for (int i = 0; i < 100; ++i) rto.OnSample(10us);
  EXPECT_EQ(rto.value(), Rto::kMin);
  for (int i = 0; i < 100; ++i) rto.BackOff();
  EXPECT_EQ(rto.value(), Rto::kMax);
}

}  // namespace
}  // namespace verbsd::tcp
