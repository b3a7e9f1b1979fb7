#include <cerrno>

#include <gmock/gmock.h>

#include "tests/harness/sim/tcp/script.h"

// Tests of segmentation, acknowledgments and windows, where the stack's own segments are not lost.
namespace verbsd::tcp {
namespace {

using testing::EndsWith;
using TcpReceive = TcpScript;

TEST_F(TcpReceive, OneAckAnswersABurstAndALoneSegmentWaits) {
  Establish();
  for (const Seq seq : {1, 1001, 2001}) Deliver({.seq = seq, .size = 1000});
  EXPECT_EQ(Sent(), ". 1 ack 3001");
  EXPECT_TRUE(TakeReady());

  EXPECT_EQ(Receive({.seq = 3001, .size = 10}), "");
  EXPECT_EQ(Wait(Receiver::kAckDelay), ". 1 ack 3011");
  EXPECT_EQ(Receive({.seq = 3011, .size = 10}), "");
  EXPECT_EQ(Write(5), "P. 1:6 ack 3021");
  EXPECT_EQ(Wait(Receiver::kAckDelay), "");
  EXPECT_EQ(Read(), 3020);
}

TEST_F(TcpReceive, DuplicateOverlappingAndOutOfWindowSegments) {
  Establish();
  Receive({.size = 100});
  Receive({.seq = 101, .size = 100});
  EXPECT_EQ(Receive({.size = 100}), ". 1 ack 201 sack 1:101");
  EXPECT_EQ(Receive({.seq = 151, .size = 100}), ". 1 ack 251 sack 151:201");
  EXPECT_EQ(Receive({.seq = 70000, .size = 100}), ". 1 ack 251");
  EXPECT_EQ(counters_[kDropTcpSequence], 2);
  EXPECT_EQ(Read(), 250);
}

TEST_F(TcpReceive, SackBlocksListTheLatestFirstAndMerge) {
  Establish();
  EXPECT_EQ(Receive({.seq = 101, .size = 100}), ". 1 ack 1 sack 101:201");
  EXPECT_EQ(Receive({.seq = 301, .size = 100}), ". 1 ack 1 sack 301:401 101:201");
  EXPECT_EQ(Receive({.seq = 9001, .size = 100}), ". 1 ack 1 sack 9001:9101 301:401 101:201");
  EXPECT_EQ(Receive({.seq = 201, .size = 100}), ". 1 ack 1 sack 101:401 9001:9101");
  EXPECT_EQ(Receive({.seq = 201, .size = 100}), ". 1 ack 1 sack 201:301 101:401 9001:9101");
  EXPECT_FALSE(TakeReady());
  EXPECT_EQ(Receive({.size = 100}), ". 1 ack 401 sack 9001:9101");
  EXPECT_EQ(Read(), 400);
  EXPECT_EQ(counters_[kTcpOutOfOrder], 5);

  EXPECT_EQ(Write(1000), "P. 1:1001 ack 401") << "a full segment has no room for them";
  EXPECT_EQ(Write(988), "P. 1001:1989 ack 401 sack 9001:9101");
}

TEST_F(TcpReceive, GapsAreBounded) {
  Establish();
  for (Seq i = 0; i <= Seq{Receiver::kMaxOutOfOrderBlocks}; ++i)
    Receive({.seq = 2 + 2 * i, .size = 1});
  EXPECT_EQ(counters_[kDropTcpReassembly], 1);
  Receive({.size = 255});
  EXPECT_EQ(Read(), 256);
}

TEST_F(TcpReceive, TheWindowClosesAndOpensByWholeSegments) {
  settings_.receive_buffer = 4000;
  Establish();
  for (const Seq seq : {1, 1001, 2001}) Deliver({.seq = seq, .size = 1000});
  Deliver({.seq = 3001, .size = 900});
  EXPECT_EQ(Receive({.flags = kFin | kAck, .seq = 3901, .size = 200}), ". 1 ack 4001");
  EXPECT_EQ(last_.window, 0);
  EXPECT_EQ(state(), State::kEstablished);

  Write(10);
  EXPECT_EQ(Receive({.seq = 4001, .size = 1, .ack = 11}), ". 11 ack 4001");
  EXPECT_EQ(Wait(1s), "") << "the probe's ACK counted";
  Read(999);
  EXPECT_EQ(Sent(), "");
  Read(1);
  EXPECT_EQ(Sent(), ". 11 ack 4001");
  EXPECT_EQ(last_.window, 1000);
}

TEST_F(TcpReceive, WindowsAreScaledButNotOnASyn) {
  syn_options_.window_scale = 7;
  Establish(1000);
  EXPECT_EQ(last_.window << 4, settings_.receive_buffer);
  EXPECT_EQ(Write(3000), ". 1:1001 ack 1");
  EXPECT_EQ(Receive({.ack = 1001, .window = 16}), ". 1001:2001 ack 1, P. 2001:3001 ack 1");
}

TEST_F(TcpReceive, TheEchoIsOfTheEarliestSegmentAcknowledged) {
  Establish(60000, 10);
  Deliver({.size = 100, .timestamp = 11});
  Receive({.seq = 101, .size = 100, .timestamp = 12});
  EXPECT_EQ(last_.timestamps->echo, 11U);
  Receive({.seq = 301, .size = 100, .timestamp = 13});
  EXPECT_EQ(last_.timestamps->echo, 11U);
  Receive({.seq = 201, .size = 100, .timestamp = 14});
  EXPECT_EQ(last_.timestamps->echo, 14U);
}

using TcpSend = TcpScript;

TEST_F(TcpSend, RecordsShareSegmentsButAreNeverDivided) {
  Establish();
  for (const size_t size : {400, 400, 400, 600, 1000, 1}) {
    written_ += socket_->Write(Pattern(written_, size));
  }
  EXPECT_EQ(Sent(), ". 1:801 ack 1, . 801:1801 ack 1, . 1801:2801 ack 1, P. 2801:2802 ack 1");
  EXPECT_EQ(Write(1), "P. 2802:2803 ack 1") << "there is no Nagle delay";
}

TEST_F(TcpSend, ARecordWaitsForTheWindowButNotForEver) {
  Establish(2400);
  EXPECT_EQ(Write(3000), ". 1:1001 ack 1, . 1001:2001 ack 1");
  EXPECT_EQ(Receive({.ack = 2001, .window = 400}), "");
  EXPECT_EQ(Wait(Rto::kMin), ". 2001:2401 ack 1");
}

TEST_F(TcpSend, AWindowThatIsAlwaysSmallIsUsed) {
  Establish(600);
  EXPECT_EQ(Write(1000), ". 1:601 ack 1");
  EXPECT_EQ(Receive({.ack = 601, .window = 600}), "P. 601:1001 ack 1");
}

TEST_F(TcpSend, AClosedWindowIsProbedForAsLongAsThePeerAnswers) {
  Establish(0);
  EXPECT_EQ(Write(10), "");
  EXPECT_EQ(Wait(200ms), ". 0 ack 1");
  EXPECT_EQ(Wait(400ms - 1ns), "");
  EXPECT_EQ(Wait(1ns), ". 0 ack 1");
  EXPECT_EQ(counters_[kTcpWindowProbes], 2);
  for (int i = 0; i < 30; ++i) {
    Receive({.window = 0});
    EXPECT_THAT(Wait(10s), EndsWith(". 0 ack 1"));
  }
  EXPECT_EQ(Receive({}), "P. 1:11 ack 1");
}

TEST_F(TcpSend, AWindowProbeDoesNotReplaceADelayedAck) {
  Establish(0);
  Write(10);
  Wait(199ms);
  Receive({.size = 5, .window = 0});
  EXPECT_EQ(Wait(1ms), ". 1 ack 6, . 0 ack 6");
}

TEST_F(TcpSend, UnansweredProbesEndTheConnection) {
  Establish(0);
  Write(10);
  EXPECT_THAT(Wait(101s), EndsWith("R. 1 ack 1"));
  EXPECT_EQ(socket_->error(), ETIMEDOUT);
}

TEST_F(TcpSend, AShrunkenWindowIsSurvived) {
  Establish();
  Write(2000);
  Receive({.ack = 1001, .window = 0});
  EXPECT_EQ(Receive({.seq = 0}), ". 1001 ack 1");
  for (int i = 0; i < 5; ++i) {
    EXPECT_THAT(Wait(60s), EndsWith("P. 1001:2001 ack 1"));
    Receive({.ack = 1001, .window = 0});
  }
  EXPECT_EQ(state(), State::kEstablished);
}

TEST_F(TcpSend, AWriterIsToldWhenThereIsRoom) {
  settings_.send_buffer = 3000;
  Establish();
  EXPECT_EQ(socket_->Write(Pattern(0, 5000)), 3000);
  Sent();
  EXPECT_FALSE(TakeReady());
  Receive({.ack = 1001});
  EXPECT_TRUE(TakeReady());
  Receive({.ack = 2001});
  EXPECT_FALSE(TakeReady());
}

TEST_F(TcpSend, SmallSegmentsInFlightAreBounded) {
  Establish();
  for (size_t i = 0; i < Sender::kMaxSegments; ++i) EXPECT_NE(Write(1), "");
  EXPECT_EQ(Write(1) + Write(1), "");
  EXPECT_EQ(Receive({.ack = 2}), "P. 385:387 ack 1");
}

TEST_F(TcpSend, AnIdleConnectionHoldsNoPage) {
  Establish();
  Write(5000);
  Receive({.size = 1000});
  EXPECT_EQ(stack().pages().spare(), 0);
  Receive({.seq = 1001, .ack = 5001});
  Read();
  EXPECT_EQ(stack().pages().spare(), 3);
  Write(1);
  EXPECT_EQ(stack().pages().spare(), 2);
  EXPECT_LE(sizeof(Tcb), 1024);
}

}  // namespace
}  // namespace verbsd::tcp
