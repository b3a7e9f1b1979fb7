#include "protocol/roce/requester.h"
#include "tests/harness/sim/script.h"

// Tests of the packets that RC sends and retransmits.
namespace verbsd::sim {
namespace {

using Rc = ScriptedTest<IBV_QPT_RC>;
using ConnectedRc = Connected<Rc>;
using enum Opcode;

TEST_F(Rc, SegmentsAMessageAtEveryMtu) {
  for (int mtu = IBV_MTU_256; mtu <= IBV_MTU_4096; ++mtu) {
    Connect(a, b, {.mtu = static_cast<ibv_mtu>(mtu)});
    const uint32_t bytes = verbs::MtuBytes(static_cast<ibv_mtu>(mtu));
    network.log.clear();
    b.PostReceive(0, {});
    Post(Operation::kWriteWithImmediate, 2 * bytes + 1);
    Run();
    EXPECT_THAT(OpcodesFrom(host_a),
                ElementsAre(kWriteFirst, kWriteMiddle, kWriteLastWithImmediate));
    EXPECT_EQ(SentBy(host_a)[1].payload_size, bytes);
    EXPECT_EQ(b.received.back().byte_len, 2 * bytes + 1);
    for (Endpoint* end : {&a, &b}) end->MoveTo(IBV_QPS_RESET);
  }
}

TEST_F(ConnectedRc, AcknowledgesABurstOfMessagesOnce) {
  for (uint32_t i = 0; i < 10; ++i) {
    wire::Packet write = a.qp->NewPacket(kWriteOnly, Psn(kPsn + i));
    write.ack_request = true;
    host_a.Send(a.qp->flow(), write);
  }
  Run();
  ASSERT_EQ(SentBy(host_b).size(), 1);
  EXPECT_EQ(SentBy(host_b)[0].packet.psn, kPsn + 9);
  EXPECT_EQ(SentBy(host_b)[0].packet.aeth.msn, 10);
}

TEST_F(ConnectedRc, AGapGetsOneNakAndIsResentFromThere) {
  Lose(host_a, kPsn + 3);
  Post(Operation::kWrite, 8 * kMtu);
  Run();
  EXPECT_EQ(host_a.counters[PortCounter::kPacketSeqErr], 1);
  EXPECT_EQ(host_a.counters[PortCounter::kRetransmittedPkts], 5);
  EXPECT_EQ(host_a.counters[PortCounter::kLocalAckTimeoutErr], 0);
  EXPECT_TRUE(Copied(0, size_t{8} * kMtu));
}

TEST_F(Rc, WhenProbesAreLostTooTheTimeoutResends) {
  Connect(a, b, {.timeout = 15});
  network.lose = [&](auto&) { return host_a.counters[PortCounter::kLocalAckTimeoutErr] == 0; };
  Post(Operation::kWrite, 8);
  Run();
  EXPECT_EQ(SentBy(host_a).back().time - SentBy(host_a)[0].time, IbTimeout(15) + 1us);
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
}

TEST_F(Rc, ATimeoutOfZeroWaitsForEver) {
  Connect(a, b, {.timeout = 0});
  Lose(host_a, kPsn);
  Post(Operation::kWrite, 8);
  network.RunFor(1h);
  EXPECT_EQ(SentBy(host_a).size(), 1);
  EXPECT_THAT(a.sent, IsEmpty());
}

TEST_F(ConnectedRc, ADuplicateSendIsAcknowledgedAndTakesNoSecondReceive) {
  b.PostReceive(0, {Host::Sge(0, 8)});
  b.PostReceive(1, {Host::Sge(8, 8)});
  Lose(host_b, kPsn);
  Post(Operation::kSend, 8);
  Run();
  EXPECT_EQ(b.received.size(), 1);
  EXPECT_EQ(host_b.counters[PortCounter::kDuplicateRequest], 1);
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
}

TEST_F(ConnectedRc, ADuplicateAtomicIsAnsweredFromItsSavedResult) {
  std::fill_n(host_b.memory.bytes.begin(), 8, 0);
  Lose(host_b, kPsn, 3);
  Post(Operation::kFetchAdd, 8);
  Run();
  EXPECT_EQ(SentBy(host_b).size(), 4);
  EXPECT_EQ(host_a.memory.bytes[0], 0);
  EXPECT_EQ(host_b.memory.bytes[0], 1);
}

TEST_F(ConnectedRc, ADuplicatePsnWithAnotherOpcodeGetsNoResponse) {
  Post(Operation::kRead, 8);
  Run();
  Inject(a, a.qp->NewPacket(Opcode::kFetchAdd, Psn(kPsn)));
  EXPECT_EQ(host_b.counters[PortCounter::kDuplicateRequest], 1);
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(Opcode::kReadResponseOnly));
}

TEST_F(ConnectedRc, AGapInReadResponsesAsksOnlyForTheRest) {
  Lose(host_b, kPsn + 2);
  Post(Operation::kRead, 5 * kMtu);
  Run();
  ASSERT_EQ(SentBy(host_a).size(), 2);
  const wire::Packet again = SentBy(host_a)[1].packet;
  EXPECT_EQ(again.psn, kPsn + 2);
  EXPECT_EQ(again.reth.virtual_address, Memory::kBase + size_t{2} * kMtu);
  EXPECT_EQ(again.reth.dma_length, 3 * kMtu);
  EXPECT_EQ(host_a.counters[PortCounter::kImpliedNakSeqErr], 1);
  EXPECT_TRUE(Copied(0, size_t{5} * kMtu));
}

TEST_F(ConnectedRc, AnAckBeyondAMissingReadResponseIsAnImpliedNak) {
  Lose(host_b, kPsn);
  Post(Operation::kRead, 8);
  Post(Operation::kWrite, 8, 64);
  Run();
  EXPECT_EQ(host_a.counters[PortCounter::kImpliedNakSeqErr], 1);
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, 8));
}

TEST_F(ConnectedRc, WaitsAsLongAsAnRnrNakAsks) {
  Post(Operation::kSend, 8);
  network.RunFor(10ms);
  EXPECT_GT(host_a.counters[PortCounter::kRnrNakRetryErr], 7) << "7 retries means for ever";
  EXPECT_GE(SentBy(host_a)[1].time - SentBy(host_b)[0].time, 160us);
  b.PostReceive(0, {Host::Sge(0, 8)});
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
}

TEST_F(ConnectedRc, ALongWaitForAReceiveCostsFewPacketsAndEndsSoonAfterOneIsPosted) {
  Post(Operation::kSend, 16 * kMtu);
  network.RunFor(2s);
  const size_t before = SentBy(host_a).size();
  network.RunFor(1s);
  EXPECT_LE(SentBy(host_a).size() - before, 8);
  b.PostReceive(0, {Host::Sge(0, 16 * kMtu)});
  network.RunFor(130ms);
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, 16 * kMtu));

  // The next wait starts afresh.
  Post(Operation::kSend, 8);
  network.RunFor(1ms);
  b.PostReceive(1, {Host::Sge(0, 8)});
  network.RunFor(1ms);
  EXPECT_EQ(a.sent.size(), 2);
}

TEST_F(Rc, KeepsToMaxRdAtomic) {
  Connect(a, b, {.rd_atomic = 2});
  network.faults.drop = 1;
  for (int i = 0; i < 5; ++i) Post(Operation::kRead, 8);
  network.RunFor(1ms);
  EXPECT_EQ(SentBy(host_a).size(), 2);
}

TEST_F(ConnectedRc, AFenceWaitsForEarlierReads) {
  Post(Operation::kRead, 8);
  Post(Operation::kWrite, 8, 64, Host::kKey, IBV_SEND_FENCE);
  Run();
  EXPECT_GT(SentBy(host_a)[1].time, SentBy(host_b)[0].time);
}

TEST_F(Rc, QpsToOneHostShareOneWindow) {
  network.faults.drop = 1;
  for (int i = 0; i < 8; ++i) {
    Endpoint& sender = host_a.AddEndpoint();
    Connect(sender, host_b.AddEndpoint());
    sender.Post({.operation = Operation::kWrite}, {Host::Sge(0, 1000 * kMtu)});
  }
  network.RunFor(1ms);
  EXPECT_EQ(SentBy(host_a).size(), host_a.window_capacity);
}

TEST_F(Rc, AQpWhosePeerIsSilentDoesNotHoldTheWindow) {
  host_a.window_capacity = roce::CongestionWindow::kMaxStandard;
  Endpoint& stuck = host_a.AddEndpoint();
  ConnectOneEnd(stuck, host_b.AddEndpoint(), {.timeout = 0});
  stuck.Post({.operation = Operation::kWrite}, {Host::Sge(0, 1000 * kMtu)});
  network.RunFor(1ms);
  Connect(a, b);
  Post(Operation::kWrite, 8);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
}

TEST_F(Rc, ALaterRequestRepairsALostTailWithoutATimeout) {
  Connect(a, b, {.timeout = 0});
  Lose(host_a, kPsn);
  Post(Operation::kWrite, 8);
  Run();
  Post(Operation::kWrite, 4 * kMtu);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
}

TEST_F(Rc, AQpThatHasTimedOutSendsOnePacketAtATime) {
  Connect(a, b, {.timeout = 12});
  network.faults.drop = 1;
  Post(Operation::kWrite, 1000 * kMtu);
  Run();
  const uint64_t probes = host_a.counters[PortCounter::kRoceAdpRetrans];
  EXPECT_LE(SentBy(host_a).size(), roce::CongestionWindow::kMaxStandard + 7 + 2 * probes);
  EXPECT_LT(probes, 20);
}

TEST_F(Rc, ALongReadIsAskedForInParts) {
  Connect(a, b, {.rd_atomic = 16});
  network.faults.drop = 1;
  Post(Operation::kRead, 1000 * kMtu);
  network.RunFor(1ms);
  EXPECT_EQ(SentBy(host_a).size(),
            roce::CongestionWindow::kMaxStandard / roce::Path::kMaxReadPackets);
  network.faults.drop = 0;
  Run();
  EXPECT_TRUE(Copied(0, size_t{1000} * kMtu));
}

TEST_F(ConnectedRc, SqdFinishesWhatHasStartedAndStartsNothing) {
  Post(Operation::kWrite, 100 * kMtu);
  network.RunFor(2us);
  a.Modify({.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1},
           IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY);
  Post(Operation::kWrite, 8);
  EXPECT_TRUE(a.qp->Query().sq_draining);
  Run();
  EXPECT_EQ(a.sent.size(), 1);
  EXPECT_THAT(a.events, ElementsAre(IBV_EVENT_SQ_DRAINED));
  a.MoveTo(IBV_QPS_RTS);
  Run();
  EXPECT_EQ(a.sent.size(), 2);
}

TEST_F(ConnectedRc, AtomicWriteAndFlushAreAnsweredByAnEmptyReadResponse) {
  Post(Operation::kAtomicWrite, 8);
  verbs::SendRequest flush{
      .operation = Operation::kFlush, .flags = IBV_SEND_SIGNALED, .length = 4 * kMtu};
  flush.remote = {
      .address = Memory::kBase, .rkey = Host::kKey, .flush_type = wire::Feth::kGlobalVisibility};
  a.Post(flush, {});
  Run();
  EXPECT_THAT(OpcodesFrom(host_a), ElementsAre(kAtomicWrite, kFlush));
  EXPECT_THAT(OpcodesFrom(host_b), ElementsAre(kReadResponseOnly, kReadResponseOnly));
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, 8));
}

TEST_F(ConnectedRc, TimeWaitAcknowledgesOnlyWhatWasExecuted) {
  Post(Operation::kWrite, 8);
  Run();
  roce::TimeWait time_wait;
  time_wait.Add(network.now(), b.qp->number(),
                b.qp->time_wait_entry().value_or(roce::TimeWait::Entry{}));
  const auto answers = [&](uint32_t psn) {
    return time_wait.Answer(network.now(), a.qp->flow(), a.qp->NewPacket(kWriteOnly, Psn(psn)),
                            host_b);
  };
  EXPECT_FALSE(answers(kPsn + 1));
  EXPECT_TRUE(answers(kPsn));
  EXPECT_EQ(network.log.back().packet.opcode, kAcknowledge);
  network.RunFor(roce::TimeWait::kPeriod + 1s);
  EXPECT_FALSE(answers(kPsn));
}

}  // namespace
}  // namespace verbsd::sim
