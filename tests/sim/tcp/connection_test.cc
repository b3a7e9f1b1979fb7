#include <cerrno>

#include "tests/harness/sim/tcp/script.h"

// Tests of opening and closing connections, and of forged segments.
namespace verbsd::tcp {
namespace {

class TcpOpen : public TcpScript {
 protected:
  void Listen(size_t backlog = 8) {
    listener_ = stack().Listen(ends_.local, ends_.local_port, backlog);
    listener_->set_observer(observer());
  }
  std::string Syn() { return Receive({.flags = kSyn, .seq = 0}); }

  std::unique_ptr<Listener> listener_;
};

TEST_F(TcpOpen, ActiveOpenOffersEveryOption) {
  EXPECT_EQ(Connect(), "S 0");
  EXPECT_EQ(last_.mss, 1460);
  EXPECT_EQ(last_.window_scale, 4);
  EXPECT_TRUE(last_.sack_permitted && last_.timestamps);
  EXPECT_EQ(socket_->Write(Pattern(0, 10)), 0);
  EXPECT_EQ(stack().Connect(now_, ends_), nullptr);
  EXPECT_FALSE(TakeReady());

  EXPECT_EQ(Receive({.flags = kSyn | kAck, .seq = 0, .timestamp = 1}), ". 1 ack 1");
  EXPECT_TRUE(TakeReady());
  EXPECT_EQ(state(), State::kEstablished);
  EXPECT_EQ(socket_->segment_size(), 988);
  EXPECT_EQ(counters_[kTcpActiveOpens], 1);
  EXPECT_EQ(counters_[kTcpInSegs], 1);
  EXPECT_EQ(counters_[kTcpOutSegs], 2);
}

TEST_F(TcpOpen, PassiveOpenOffersOnlyWhatThePeerDid) {
  syn_options_ = {.mss = std::nullopt, .sack = false};
  Listen();
  EXPECT_EQ(Syn(), "S. 0 ack 1");
  EXPECT_FALSE(last_.window_scale || last_.sack_permitted || last_.timestamps);
  EXPECT_EQ(Syn(), "S. 0 ack 1");
  EXPECT_EQ(Receive({.ack = 7}), "R 7");
  EXPECT_EQ(listener_->Accept(), nullptr);

  EXPECT_EQ(Receive({.size = 10}), "");
  EXPECT_TRUE(TakeReady());
  socket_ = listener_->Accept();
  EXPECT_EQ(socket_->segment_size(), 536);
  EXPECT_EQ(Read(), 10);
  EXPECT_EQ(counters_[kTcpPassiveOpens], 1);
}

TEST_F(TcpOpen, MssAndWindowScaleAreClamped) {
  syn_options_ = {.mss = 0, .window_scale = 255};
  Establish();
  EXPECT_EQ(socket_->segment_size(), 88);
  EXPECT_EQ(Receive({.window = 1}), "");
  EXPECT_EQ(Write(100), ". 1:89 ack 1, P. 89:101 ack 1");
}

TEST_F(TcpOpen, SimultaneousOpen) {
  Connect();
  EXPECT_EQ(Syn(), "S. 0 ack 1");
  EXPECT_EQ(Receive({.flags = kSyn | kAck, .seq = 0}), ". 1 ack 1");
  EXPECT_EQ(state(), State::kEstablished);
}

TEST_F(TcpOpen, OnlyAResetThatAcknowledgesTheSynRefuses) {
  Connect();
  EXPECT_EQ(Receive({.flags = kRst}), "");
  EXPECT_EQ(Receive({.flags = kRst | kAck, .ack = 2}), "");
  EXPECT_EQ(Receive({.flags = kSyn | kAck, .seq = 0, .ack = 9}), "R 9");
  EXPECT_EQ(counters_[kDropTcpAck], 3);
  EXPECT_EQ(Receive({.flags = kRst | kAck}), "");
  EXPECT_TRUE(TakeReady());
  EXPECT_EQ(Read(), 0);
  EXPECT_EQ(socket_->condition(), Condition::kBroken);
  EXPECT_EQ(socket_->error(), ECONNREFUSED);
}

TEST_F(TcpOpen, TheSynBacksOffAndGivesUp) {
  Connect();
  for (const Duration pause : {1s, 2s, 4s, 8s}) {
    EXPECT_EQ(Wait(pause - 1ns), "");
    EXPECT_EQ(Wait(1ns), "S 0");
  }
  EXPECT_EQ(Wait(15s), "");
  EXPECT_EQ(socket_->error(), ETIMEDOUT);
  EXPECT_EQ(stack().connection_count(), 0);
}

TEST_F(TcpOpen, AfterALostSynTheWindowIsOneSegmentAndTheRtoThreeSeconds) {
  Connect();
  Wait(1s);
  Receive({.flags = kSyn | kAck, .seq = 0});
  EXPECT_EQ(Write(2000), ". 1:1001 ack 1");
  EXPECT_EQ(Wait(3s - 1ns), "");
  EXPECT_EQ(Wait(1ns), ". 1:1001 ack 1");
}

TEST_F(TcpOpen, AClosedPortResets) {
  EXPECT_EQ(Syn(), "R. 0 ack 1");
  EXPECT_EQ(Receive({.ack = 77}), "R 77");
  EXPECT_EQ(Receive({.flags = kRst}), "");
  EXPECT_EQ(counters_[kDropTcpNoConnection], 3);
  EXPECT_EQ(counters_[kTcpOutRsts], 2);
}

TEST_F(TcpOpen, AWildcardCoversOneIpVersion) {
  listener_ = stack().Listen(wire::IpAddress{}, ends_.local_port, 1);
  EXPECT_EQ(stack().Listen(wire::IpAddress{}, ends_.local_port, 1), nullptr);
  EXPECT_EQ(Syn(), "R. 0 ack 1");
  ends_.local = {{0x20, 0x01, 0x0d, 0xb8, 1}};
  ends_.remote = {{0x20, 0x01, 0x0d, 0xb8, 2}};
  EXPECT_EQ(Syn(), "S. 0 ack 1");
  EXPECT_EQ(last_.mss, 1440);
}

TEST_F(TcpOpen, AFullBacklogDropsSynsUntilAHandshakeGoesStale) {
  Listen(2);
  Syn();
  Receive({});
  ends_.remote_port = 1;
  EXPECT_EQ(Syn(), "S. 0 ack 1");
  ends_.remote_port = 2;
  EXPECT_EQ(Syn(), "");
  EXPECT_EQ(counters_[kDropTcpBacklog], 1);

  Wait(1s);
  EXPECT_EQ(Syn(), "S. 0 ack 1");
  EXPECT_EQ(stack().connection_count(), 2);
  EXPECT_EQ(listener_->Accept()->connection().ends().remote_port, 5000);
}

TEST_F(TcpOpen, ClosingAListenerResetsUnacceptedConnections) {
  Listen();
  Syn();
  Receive({});
  listener_.reset();
  EXPECT_EQ(Sent(), "R. 1 ack 1");
  EXPECT_EQ(stack().connection_count(), 0);
}

TEST_F(TcpOpen, InitialSequenceNumbersFollowTheClockAndDifferByEndpoints) {
  Connect();
  const uint32_t first = iss_;
  socket_.reset();
  now_ += 4ms;
  Connect();
  EXPECT_EQ(iss_ - first, 1000);
  ++ends_.local_port;
  Connect();
  EXPECT_GT(std::abs(RestoreSeq(iss_, first) - first), 1 << 20);
}

TEST_F(TcpOpen, OnlyALaterSynReopensFromTimeWait) {
  Establish(60000, 100);
  Listen();
  socket_.reset();
  Sent();
  Receive({.flags = kFin | kAck, .ack = 2, .timestamp = 100});
  EXPECT_EQ(Receive({.flags = kSyn, .seq = 0, .timestamp = 99}), ". 2 ack 2");
  EXPECT_EQ(Receive({.flags = kSyn, .seq = 0}), ". 2 ack 2");
  EXPECT_EQ(Receive({.flags = kSyn, .seq = 0, .timestamp = 101}), "S. 0 ack 1");
}

using TcpClose = TcpScript;

TEST_F(TcpClose, ActiveCloseEndsInTimeWait) {
  Establish();
  Write(10);
  socket_->Shutdown();
  EXPECT_EQ(Sent(), "F. 11 ack 1");
  EXPECT_EQ(socket_->Write(Pattern(0, 1)), 0);
  Receive({.size = 5, .ack = 12});
  EXPECT_EQ(state(), State::kFinWait2);
  EXPECT_EQ(Receive({.flags = kFin | kAck, .seq = 6, .ack = 12}), ". 12 ack 7");
  EXPECT_EQ(Read(), 5);
  EXPECT_EQ(socket_->condition(), Condition::kOpen);
  EXPECT_EQ(Read(), 0);
  EXPECT_EQ(socket_->condition(), Condition::kEnded);

  Wait(30s);
  EXPECT_EQ(Receive({.flags = kFin | kAck, .seq = 6, .ack = 12}), ". 12 ack 7");
  EXPECT_EQ(Receive({.flags = kRst, .seq = 7}), "");
  EXPECT_EQ(Wait(60s - 1ns), "");
  EXPECT_EQ(state(), State::kTimeWait);
  Wait(1ns);
  EXPECT_EQ(stack().connection_count(), 0);
  EXPECT_EQ(socket_->error(), 0);
}

TEST_F(TcpClose, PassiveClose) {
  Establish();
  EXPECT_EQ(Receive({.flags = kFin | kAck}), ". 1 ack 2");
  EXPECT_TRUE(TakeReady());
  EXPECT_EQ(Write(10), "P. 1:11 ack 2");
  Receive({.seq = 2, .ack = 11});
  socket_.reset();
  EXPECT_EQ(Sent(), "F. 11 ack 2");
  EXPECT_EQ(Wait(100ms), "F. 11 ack 2");
  EXPECT_EQ(Receive({.seq = 2, .ack = 12}), "");
  EXPECT_EQ(stack().connection_count(), 0);
}

TEST_F(TcpClose, SimultaneousClose) {
  Establish();
  socket_->Shutdown();
  Sent();
  EXPECT_EQ(Receive({.flags = kFin | kAck}), ". 2 ack 2");
  EXPECT_EQ(state(), State::kClosing);
  Receive({.seq = 2, .ack = 2});
  EXPECT_EQ(state(), State::kTimeWait);
}

TEST_F(TcpClose, AFinWaitsForTheDataBeforeIt) {
  Establish();
  EXPECT_EQ(Receive({.flags = kFin | kAck, .seq = 11, .size = 10}), ". 1 ack 1 sack 11:21");
  EXPECT_EQ(state(), State::kEstablished);
  EXPECT_EQ(Receive({.size = 10}), ". 1 ack 22");
  EXPECT_EQ(Read(), 20);
}

TEST_F(TcpClose, AnAbortResetsAndSendsNoMore) {
  Establish();
  Write(10);
  socket_->Abort();
  EXPECT_EQ(Wait(10s), "R. 11 ack 1");
  EXPECT_EQ(socket_->condition(), Condition::kBroken);
  EXPECT_EQ(socket_->error(), ECONNABORTED);
}

TEST_F(TcpClose, WhatCameBeforeAResetCanBeRead) {
  Establish();
  Receive({.size = 10});
  Receive({.flags = kRst, .seq = 11});
  EXPECT_EQ(socket_->Write(Pattern(0, 1)), 0);
  EXPECT_EQ(socket_->condition(), Condition::kOpen);
  EXPECT_EQ(Read(), 10);
  EXPECT_EQ(Read(), 0);
  EXPECT_EQ(socket_->condition(), Condition::kBroken);
  EXPECT_EQ(socket_->error(), ECONNRESET);
  EXPECT_EQ(counters_[kTcpInRsts], 1);
}

TEST_F(TcpClose, AResetAfterAFinBreaksOnlyTheWriter) {
  Establish();
  Receive({.flags = kFin | kAck});
  Receive({.flags = kRst, .seq = 2});
  EXPECT_EQ(Read(), 0);
  EXPECT_EQ(socket_->condition(), Condition::kEnded);
  EXPECT_EQ(socket_->Write(Pattern(0, 1)), 0);
  EXPECT_EQ(socket_->condition(), Condition::kBroken);
}

TEST_F(TcpClose, AnOrphanDiscardsDataAndDoesNotLingerForEver) {
  settings_.linger = 5s;
  Establish();
  socket_.reset();
  Sent();
  Receive({.size = 100, .ack = 2});
  EXPECT_EQ(stack().pages().spare(), 1);
  EXPECT_EQ(Wait(5s), ". 2 ack 101, R. 2 ack 101");
  EXPECT_EQ(stack().connection_count(), 0);
}

TEST_F(TcpClose, TimeWaitIsBounded) {
  settings_.max_time_wait = 2;
  for (ends_.local_port = 1; ends_.local_port < 5; ++ends_.local_port) {
    Establish();
    socket_.reset();
    Sent();
    EXPECT_EQ(Receive({.flags = kFin | kAck, .ack = 2}), ". 2 ack 2");
  }
  EXPECT_EQ(stack().connection_count(), 2);
}

TEST_F(TcpClose, KeepAlivesFindADeadPeer) {
  settings_.keep_alive_probes = 2;
  Establish();
  EXPECT_EQ(Wait(30s), ". 0 ack 1");
  Receive({});
  EXPECT_EQ(Wait(30s - 1ns), "");
  EXPECT_EQ(Wait(20s), ". 0 ack 1, . 0 ack 1");
  EXPECT_EQ(Wait(1ns), "R. 1 ack 1");
  EXPECT_EQ(socket_->error(), ETIMEDOUT);
  EXPECT_EQ(counters_[kTcpKeepAlives], 3);
  EXPECT_EQ(counters_[kTcpGaveUp], 1);
}

TEST_F(TcpClose, ThePeersKeepAlivesAreAnswered) {
  Establish();
  EXPECT_EQ(Receive({.seq = 0}), ". 1 ack 1");
  EXPECT_EQ(Receive({.seq = 0, .size = 1}), ". 1 ack 1 sack 0:1");
}

using TcpForgery = TcpScript;

TEST_F(TcpForgery, AResetMustMatchRcvNxtExactly) {
  Establish();
  EXPECT_EQ(Receive({.flags = kRst, .seq = 0}), "");
  EXPECT_EQ(Receive({.flags = kRst, .seq = 70000}), "");
  EXPECT_EQ(Receive({.flags = kRst, .seq = 2}), ". 1 ack 1");
  EXPECT_EQ(state(), State::kEstablished);
  EXPECT_EQ(counters_[kDropTcpSequence], 2);
  EXPECT_EQ(counters_[kTcpChallengeAcks], 1);
}

TEST_F(TcpForgery, SynsGetChallengeAcksAtALimitedRate) {
  Establish();
  for (int i = 0; i < 10; ++i) EXPECT_EQ(Receive({.flags = kSyn, .seq = i}), ". 1 ack 1");
  EXPECT_EQ(Receive({.flags = kSyn}), "");
  Wait(1s);
  EXPECT_EQ(Receive({.flags = kSyn}), ". 1 ack 1");
  EXPECT_EQ(state(), State::kEstablished);
}

TEST_F(TcpForgery, DataNeedsAPlausibleAck) {
  Establish();
  EXPECT_EQ(Receive({.size = 10, .ack = 2}), ". 1 ack 1");
  EXPECT_EQ(Receive({.size = 10, .ack = -60000}), ". 1 ack 1");
  EXPECT_EQ(Receive({.flags = 0, .size = 10}), "");
  EXPECT_EQ(Read(), 0);
  EXPECT_EQ(counters_[kDropTcpAck], 3);
  Receive({.size = 10, .ack = -59999});
  EXPECT_EQ(Read(), 10);
}

TEST_F(TcpForgery, DataNeedsAFreshTimestamp) {
  Establish(60000, 0xffffffff);
  EXPECT_EQ(Receive({.size = 10, .timestamp = 0xfffffffe}), ". 1 ack 1");
  EXPECT_EQ(Receive({.size = 10}), "");
  EXPECT_EQ(counters_[kDropTcpTimestamp], 2);
  Receive({.size = 10, .timestamp = 0});
  EXPECT_EQ(Read(), 10);
}

}  // namespace
}  // namespace verbsd::tcp
