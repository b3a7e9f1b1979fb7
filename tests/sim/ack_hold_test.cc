#include "protocol/roce/ack_hold.h"

#include "tests/harness/sim/script.h"

// Tests of when an ACK is held for the application's answer, and of what releases it.
namespace verbsd::sim {
namespace {

using roce::AckHold;

class HeldAck : public Connected<ScriptedTest<IBV_QPT_RC>> {
 protected:
  // Returns what B sends before its application has had time to answer.
  std::vector<Opcode> Ping() {
    network.log.clear();
    Post(Operation::kWrite, 8);
    network.RunFor(AckHold::kMaxReplyDelay / 2);
    return OpcodesFrom(host_b);
  }

  void Pong(Operation operation = Operation::kWrite) {
    b.PostRdma(operation, 8);
    network.RunFor(2 * AckHold::kMaxReplyDelay);
  }

  void PingPongUntilAcksAreHeld() {
    for (int i = 0; i < AckHold::kCreditNeeded; ++i) {
      ASSERT_THAT(Ping(), ElementsAre(Opcode::kAcknowledge));
      Pong();
    }
  }
};

TEST_F(HeldAck, IsSentWithTheAnswerAfterConsecutivePromptAnswers) {
  PingPongUntilAcksAreHeld();
  EXPECT_THAT(Ping(), IsEmpty());
  Pong();
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kWriteOnly, Opcode::kAcknowledge));
  EXPECT_EQ(a.sent.size(), AckHold::kCreditNeeded + 1);
}

TEST_F(HeldAck, GoesBeforeAnAnswerThatCompletesAReceive) {
  PingPongUntilAcksAreHeld();
  a.PostReceive(0, {Host::Sge(0, 8)});
  EXPECT_THAT(Ping(), IsEmpty());
  Pong(Operation::kSend);
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kAcknowledge, Opcode::kSendOnly));
}

TEST_F(HeldAck, BecomesAStatusAsLongAsTheAnswerOnALinkThatPrefersEqualSizes) {
  for (Endpoint* end : {&a, &b}) {
    end->host.equal_sizes = true;
    end->host.bulk_pool.emplace();
    end->MoveTo(IBV_QPS_RESET);
  }
  Connect(a, b);
  PingPongUntilAcksAreHeld();
  for (int round = 0; round < 2; ++round) {
    a.PostReceive(0, {Host::Sge(0, 100)});
    EXPECT_THAT(Ping(), IsEmpty());
    b.PostRdma(Operation::kSend, 100);
    network.RunFor(AckHold::kMaxReplyDelay);
  }
  ASSERT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kBulkStatus, Opcode::kSendOnly));
  const auto size = [](const auto& sent) {
    return wire::PacketSize(sent.packet, sent.payload_size);
  };
  EXPECT_EQ(size(SentBy(host_b)[0]), size(SentBy(host_b)[1]));
  EXPECT_EQ(a.sent.size(), AckHold::kCreditNeeded + 2);
}

TEST_F(HeldAck, IsStillHeldAfterOneLateAnswerAmongMany) {
  PingPongUntilAcksAreHeld();
  for (int i = 0; i < 100; ++i) {
    Ping();
    Pong();
  }
  Ping();
  network.RunFor(2 * AckHold::kMaxHold);
  Pong();
  EXPECT_THAT(Ping(), IsEmpty());
}

TEST_F(HeldAck, IsSentAloneAtItsDeadlineAndIsNotHeldAgainSoon) {
  PingPongUntilAcksAreHeld();
  EXPECT_THAT(Ping(), IsEmpty());
  network.RunFor(AckHold::kMaxHold);
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kAcknowledge));
  EXPECT_EQ(host_a.counters[PortCounter::kRetransmittedPkts], 0);
  PingPongUntilAcksAreHeld();
  EXPECT_THAT(Ping(), ElementsAre(Opcode::kAcknowledge));
}

TEST_F(HeldAck, IsSentWhenASecondMessageArrives) {
  PingPongUntilAcksAreHeld();
  EXPECT_THAT(Ping(), IsEmpty());
  EXPECT_THAT(Ping(), ElementsAre(Opcode::kAcknowledge));
  EXPECT_EQ(a.sent.size(), AckHold::kCreditNeeded + 2);
}

TEST_F(HeldAck, IsNotHeldForADuplicateRequest) {
  PingPongUntilAcksAreHeld();
  network.log.clear();
  wire::Packet duplicate = a.qp->NewPacket(Opcode::kWriteOnly, Psn(kPsn));
  duplicate.ack_request = true;
  Inject(a, duplicate);
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kAcknowledge));
}

TEST_F(HeldAck, IsSentBeforeItsQpIsReset) {
  PingPongUntilAcksAreHeld();
  EXPECT_THAT(Ping(), IsEmpty());
  b.MoveTo(IBV_QPS_RESET);
  Run();
  ASSERT_EQ(a.sent.size(), AckHold::kCreditNeeded + 1);
  EXPECT_EQ(a.sent.back().status, IBV_WC_SUCCESS);
}

TEST_F(HeldAck, DoesNotOutlastAShortTimeout) {
  for (Endpoint* end : {&a, &b}) end->MoveTo(IBV_QPS_RESET);
  Connect(a, b, {.timeout = 5, .retry_count = 0});
  PingPongUntilAcksAreHeld();
  Ping();
  Run();
  ASSERT_EQ(a.sent.size(), AckHold::kCreditNeeded + 1);
  EXPECT_EQ(a.sent.back().status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace verbsd::sim
