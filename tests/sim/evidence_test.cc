#include "tests/harness/sim/script.h"

// What an RC QP can say of why it is waiting.
namespace verbsd::sim {
namespace {

class RcEvidence : public Connected<ScriptedTest<IBV_QPT_RC>> {
 protected:
  std::optional<Evidence> WaitOf(Endpoint& end) {
    network.RunFor(60ms);
    return end.qp->Observe(network.now()).waiting;
  }
};

TEST_F(RcEvidence, AQpThatIsAnsweredIsNotWaiting) {
  Post(Operation::kWrite, 5000);
  EXPECT_FALSE(WaitOf(a));
}

TEST_F(RcEvidence, LongPacketsVanishWhileShortOnesAreAnswered) {
  network.lose = [](const Network::Record& sent) { return sent.payload_size == kMtu; };
  Post(Operation::kWrite, 100);
  Post(Operation::kWrite, kMtu + 8);
  const Evidence evidence = WaitOf(a).value();
  EXPECT_EQ(evidence.waiting_size - evidence.longest_passed, kMtu - 100);
  EXPECT_FALSE(evidence.hears_peer);
  EXPECT_FALSE(evidence.evident);
}

TEST_F(RcEvidence, OnlyTheEndThatIsNotHeardHearsItsPeer) {
  network.lose = [](const Network::Record& sent) { return sent.source == kAddressA; };
  for (Endpoint* end : {&a, &b}) end->PostRdma(Operation::kWrite, 8);
  EXPECT_TRUE(WaitOf(a).value().hears_peer);
  EXPECT_FALSE(b.qp->Observe(network.now()).waiting.value().hears_peer);
}

TEST_F(RcEvidence, AnOldAckIsNoAnswer) {
  Post(Operation::kWrite, 8);
  network.RunFor(2ms);
  network.lose = [](const Network::Record& sent) { return sent.source == kAddressA; };
  Post(Operation::kWrite, 8);
  network.RunFor(50ms);
  const wire::Packet ack = b.qp->NewPacket(Opcode::kAcknowledge, wire::Psn(kPsn));
  Inject(b, ack);
  const Evidence evidence = WaitOf(a).value();
  EXPECT_EQ(host_a.counters[PortCounter::kDropStaleResponse], 1);
  EXPECT_FALSE(evidence.is_answered);
  EXPECT_FALSE(evidence.evident);
}

TEST_F(RcEvidence, RnrNaksAreTheCauseOnlyWhileTheyKeepComing) {
  Post(Operation::kSend, 8);
  EXPECT_EQ(WaitOf(a).value().evident, Cause::kPeerHasNoReceives);
  network.lose = [](const Network::Record&) { return true; };
  network.RunFor(100ms);
  EXPECT_FALSE(WaitOf(a).value().evident);
}

}  // namespace
}  // namespace verbsd::sim
