#include "protocol/roce/ack_hold.h"

#include "tests/harness/sim/script.h"

// When an ACK waits for the application's answer, and what ends the wait.
namespace verbsd::sim {
namespace {

using roce::AckHold;

class HeldAck : public Script<IBV_QPT_RC> {
 protected:
  void SetUp() override { Connect(a, b); }

  // Returns what B sends before its application has had time to answer.
  std::vector<Opcode> Ping() {
    network.log.clear();
    Post(Operation::kWrite, 8);
    network.RunFor(AckHold::kMaxReplyDelay / 2);
    return OpcodesFrom(host_b);
  }

  void Pong(Operation operation = Operation::kWrite) {
    verbs::SendRequest request{.operation = operation};
    request.remote = {.address = Memory::kBase, .rkey = Host::kKey};
    b.Post(request, {Host::Sge(0, 8)});
    network.RunFor(2 * AckHold::kMaxReplyDelay);
  }

  void AnswerARow() {
    for (uint32_t i = 0; i < AckHold::kInitialStreak; ++i) {
      ASSERT_THAT(Ping(), ElementsAre(Opcode::kAcknowledge));
      Pong();
    }
  }
};

TEST_F(HeldAck, LeavesWithTheAnswerAfterARowOfPromptOnes) {
  AnswerARow();
  EXPECT_THAT(Ping(), IsEmpty());
  Pong();
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kWriteOnly, Opcode::kAcknowledge));
  EXPECT_EQ(a.sent.size(), AckHold::kInitialStreak + 1);
}

TEST_F(HeldAck, GoesBeforeAnAnswerThatCompletesAReceive) {
  AnswerARow();
  a.PostReceive(0, {Host::Sge(0, 8)});
  EXPECT_THAT(Ping(), IsEmpty());
  Pong(Operation::kSend);
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kAcknowledge, Opcode::kSendOnly));
}

TEST_F(HeldAck, LeavesAloneAtItsDeadlineAndIsNotHeldAgainSoon) {
  AnswerARow();
  EXPECT_THAT(Ping(), IsEmpty());
  network.RunFor(AckHold::kMaxHold);
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kAcknowledge));
  EXPECT_EQ(host_a.counters[PortCounter::kRetransmittedPkts], 0);
  AnswerARow();
  EXPECT_THAT(Ping(), ElementsAre(Opcode::kAcknowledge));
}

TEST_F(HeldAck, LeavesWhenASecondMessageComes) {
  AnswerARow();
  EXPECT_THAT(Ping(), IsEmpty());
  EXPECT_THAT(Ping(), ElementsAre(Opcode::kAcknowledge));
  EXPECT_EQ(a.sent.size(), AckHold::kInitialStreak + 2);
}

TEST_F(HeldAck, IsNotHeldFromARepeat) {
  AnswerARow();
  network.log.clear();
  wire::Packet repeat = a.qp->NewPacket(Opcode::kWriteOnly, Psn(kPsn));
  repeat.ack_request = true;
  Inject(a, repeat);
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kAcknowledge));
}

TEST_F(HeldAck, LeavesBeforeItsQpIsReset) {
  AnswerARow();
  EXPECT_THAT(Ping(), IsEmpty());
  b.Modify({.qp_state = IBV_QPS_RESET}, IBV_QP_STATE);
  Run();
  ASSERT_EQ(a.sent.size(), AckHold::kInitialStreak + 1);
  EXPECT_EQ(a.sent.back().status, IBV_WC_SUCCESS);
}

TEST_F(HeldAck, DoesNotOutlastAShortTimeout) {
  for (Endpoint* end : {&a, &b}) end->Modify({.qp_state = IBV_QPS_RESET}, IBV_QP_STATE);
  Connect(a, b, {.timeout = 5, .retry_count = 0});
  AnswerARow();
  Ping();
  Run();
  ASSERT_EQ(a.sent.size(), AckHold::kInitialStreak + 1);
  EXPECT_EQ(a.sent.back().status, IBV_WC_SUCCESS);
}

}  // namespace
}  // namespace verbsd::sim
