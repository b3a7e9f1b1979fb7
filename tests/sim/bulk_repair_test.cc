#include "tests/harness/sim/bulk.h"

// Tests of the bulk leg's recovery from loss, outages, stalls and resets.
namespace verbsd::sim {
namespace {

using enum PortCounter;

class BulkOperation : public Bulk, public testing::WithParamInterface<Operation> {
 protected:
  Host& source() { return GetParam() == Operation::kRead ? host_b : host_a; }
  Host& sink() { return GetParam() == Operation::kRead ? host_a : host_b; }
};
INSTANTIATE_TEST_SUITE_P(Each, BulkOperation, testing::Values(Operation::kWrite, Operation::kRead));

TEST_P(BulkOperation, RetransmitsOnlyWhatWasLost) {
  Open();
  uint64_t losses = 0;
  for (const uint32_t index : {0, 5, 15}) {
    network.lose = [psn = a.qp->Query().sq_psn + index](const Network::Record& sent) {
      return sent.payload_size == kMtu && sent.packet.psn == psn && sent.packet.beth.attempt < 2;
    };
    Post(GetParam(), kLong, size_t{index} * kLong);
    network.RunFor(20ms);
    losses += 2;
    EXPECT_EQ(source().counters[kBulkRetransmittedPkts], losses);
    EXPECT_TRUE(Copied(size_t{index} * kLong, kLong));
  }
  EXPECT_EQ(a.sent.size(), 3);
  EXPECT_EQ(host_a.counters[kRetransmittedPkts], 0);
}

TEST_P(BulkOperation, PlacesPastAGapButNotTheLastPacketOrALaterMessage) {
  OpenLossy();
  KeepLosing(kNext + 2);
  Post(GetParam(), kLong);
  Post(GetParam(), kLong, kLong);
  network.RunFor(1ms);
  EXPECT_TRUE(Copied(size_t{3} * kMtu, size_t{12} * kMtu));
  EXPECT_FALSE(Copied(kLong - 8, 8));
  EXPECT_FALSE(Copied(kLong + kMtu, 8));
  EXPECT_THAT(a.sent, IsEmpty());
  EXPECT_EQ(sink().counters[kBulkPlacedPkts], 12);
  EXPECT_EQ(sink().counters[kBulkHeldPkts], 17);
  losing = false;
  Run();
  EXPECT_TRUE(Copied(0, size_t{2} * kLong));
}

TEST_P(BulkOperation, NothingIsPlacedAfterDeregistration) {
  OpenLossy();
  KeepLosing(kNext + 2);
  Post(GetParam(), kLong);
  Post(GetParam(), kLong, kLong);
  network.RunFor(1ms);
  sink().keys.RemoveRegion(Host::kKey);
  const Buffer before = sink().memory.bytes;
  losing = false;
  Run();
  EXPECT_TRUE(sink().memory.bytes == before);
  const ibv_wc_status status =
      GetParam() == Operation::kRead ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_ACCESS_ERR;
  EXPECT_THAT(Statuses(a.sent), ElementsAre(status, IBV_WC_WR_FLUSH_ERR));
  EXPECT_EQ(sink().bulk_pool->in_use(), 0);
}

TEST_P(BulkOperation, NothingIsRetransmittedAfterDeregistration) {
  Open();
  KeepLosing(kNext + 2);
  Post(GetParam(), kLong);
  network.RunFor(1ms);
  source().keys.RemoveRegion(Host::kKey);
  network.RunFor(100us);
  losing = false;
  Run();
  ASSERT_EQ(a.sent.size(), 1);
  EXPECT_NE(a.sent[0].status, IBV_WC_SUCCESS);
  EXPECT_FALSE(Copied(size_t{2} * kMtu, 8));
}

TEST_P(BulkOperation, AFaultPastAGapFailsItsOwnRequest) {
  Open();
  KeepLosing(kNext + 2);
  sink().memory.unmapped_from = Memory::kBase + kLong / 2;
  Post(GetParam(), kLong);
  Run();
  EXPECT_THAT(
      Statuses(a.sent),
      ElementsAre(GetParam() == Operation::kRead ? IBV_WC_LOC_PROT_ERR : IBV_WC_REM_ACCESS_ERR));
}

TEST_P(BulkOperation, FallsBackToStandardPacketsIfThePathStopsCarryingIt) {
  Open();
  network.lose = [](auto& sent) { return sent.packet.service == wire::Service::kBulk; };
  Post(GetParam(), 500 * kMtu);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, size_t{500} * kMtu));
}

TEST_P(BulkOperation, ADeadPeerFailsItNoSoonerThanTheAttributesSay) {
  Open({.timeout = 12, .retry_count = 5});
  Post(GetParam(), 1000 * kMtu);
  network.RunFor(40us);
  network.faults.drop = 1;
  const Time died = network.now();
  ASSERT_TRUE(network.RunUntil([&] { return !a.sent.empty(); }));
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_RETRY_EXC_ERR));
  EXPECT_GE(network.now() - died, 6 * IbTimeout(12) - 40us);
  network.RunFor(30s);
  EXPECT_EQ(b.qp->deadline(), kNever) << "the responder gives up too";
}

TEST_P(BulkOperation, APathThatCarriesOnlyShortPacketsFailsIt) {
  Open();
  network.lose = [](auto& sent) { return sent.payload_size == kMtu; };
  Post(GetParam(), 64 * kMtu);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_RETRY_EXC_ERR));
}

TEST_P(BulkOperation, RecoversFromTailLossAfterTheRttHasGrown) {
  Open({.timeout = 20});
  network.latency = 50ms;
  network.lose = [](auto& sent) {
    return sent.payload_size == kMtu && sent.packet.beth.attempt == 0;
  };
  Post(GetParam(), kLong);
  network.RunFor(1s);
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
}

struct Message {
  Operation operation;
  uint32_t length;
};

class BulkPipeline : public Bulk, public testing::WithParamInterface<Message> {};
INSTANTIATE_TEST_SUITE_P(
    Each, BulkPipeline,
    testing::Values(Message{Operation::kSend, 8}, Message{Operation::kSend, 4096},
                    Message{Operation::kSendWithImmediate, 20000}, Message{Operation::kWrite, 8},
                    Message{Operation::kWriteWithImmediate, 2000}, Message{Operation::kRead, 8},
                    Message{Operation::kFetchAdd, 8}));

TEST_P(BulkPipeline, EachLossCostsOnePacketWhateverTheOperationAndSize) {
  constexpr uint32_t kMessages = 16, kStride = 32 * kMtu;
  Open({.rd_atomic = kMessages});
  network.lose = [](const Network::Record& sent) {
    return IsLegData(sent.packet) && sent.packet.psn == kNext + 3 && sent.packet.beth.attempt == 0;
  };
  for (uint64_t i = 0; i < kMessages; ++i) {
    b.PostReceive(i, {Host::Sge(i * kStride, kStride)});
    Post(GetParam().operation, GetParam().length, i * kStride);
  }
  network.RunFor(1ms);
  EXPECT_THAT(Statuses(a.sent),
              testing::AllOf(testing::SizeIs(kMessages), testing::Each(IBV_WC_SUCCESS)));
  const bool has_response =
      GetParam().operation == Operation::kRead || GetParam().operation == Operation::kFetchAdd;
  EXPECT_EQ(host_a.counters[kBulkRetransmittedPkts], 1);
  EXPECT_EQ(host_b.counters[kBulkRetransmittedPkts], has_response ? 1 : 0);
  EXPECT_EQ(host_a.counters[kRetransmittedPkts], 0);
}

TEST_F(Bulk, AReadNeverReturnsNewerDataThanALaterOne) {
  Open();
  uint8_t version = 0;
  const auto update = [&] { std::ranges::fill(host_b.memory.bytes, ++version); };
  // The first long READ has no digests, and the second has.
  for (const uint32_t length : {kLong, kLong, 8U}) {
    update();
    losing = true;
    network.lose = [this, psn = a.qp->Query().sq_psn](const Network::Record& sent) {
      const bool lost = sent.payload_size > 0 && sent.packet.is(wire::kResponse) &&
                        sent.packet.psn == psn && losing;
      losing &= !lost;
      return lost;
    };
    Post(Operation::kRead, length);
    Post(Operation::kRead, 8, kLong);
    ASSERT_TRUE(network.RunUntil([&] { return !losing; }));
    network.RunFor(10us);
    update();
    network.RunFor(1ms);
    EXPECT_EQ(host_a.memory.bytes[0], version);
    EXPECT_EQ(host_a.memory.bytes[kLong], version);
  }
  EXPECT_EQ(a.sent.size(), 6);
}

TEST_F(Bulk, AReadThatIsRetriedOffTheLegIsNotFollowedByTheOldDataOfALaterOne) {
  Open();
  std::ranges::fill(host_b.memory.bytes, 1);
  network.keeps_log = false;
  network.lose = [this](const Network::Record& sent) {
    if (sent.packet.on_bulk_leg()) return losing && sent.packet.psn == kNext && IsResponse(sent);
    if (std::exchange(losing, false)) std::ranges::fill(host_b.memory.bytes, 2);
    return false;
  };
  Post(Operation::kRead, 8);
  Post(Operation::kRead, kLong, kLong);
  Run();
  EXPECT_EQ(host_a.counters[kLocalAckTimeoutErr], 1);
  EXPECT_TRUE(Copied(0, 8) && Copied(kLong, kLong));
}

TEST_F(Bulk, AReadThatIsExecutedAgainDoesNotFillTheGapBeforeTheOldDataOfALaterOne) {
  Open();
  std::ranges::fill(host_b.memory.bytes, 1);
  network.lose = [this, left = 1](const Network::Record& sent) mutable {
    if (IsResponse(sent)) return left-- > 0;
    return losing && sent.packet.opcode == Opcode::kBulkStatus && sent.source == kAddressA;
  };
  Post(Operation::kRead, 8);
  Post(Operation::kRead, 8, kLong);
  network.RunFor(100us);
  std::ranges::fill(host_b.memory.bytes, 2);
  wire::Packet nak = b.qp->NewPacket(Opcode::kAcknowledge, wire::Psn(kNext));
  nak.aeth.syndrome = wire::Aeth::Nak(wire::NakCode::kSequenceError);
  Inject(b, nak);
  losing = false;
  Run();
  EXPECT_TRUE(Copied(0, 8) && Copied(kLong, 8));
}

// Repairs keep the sender from probing, so it must see for itself that a resync is needed.
TEST_F(Bulk, AReportedPacketThatIsExpectedAgainIsAbandonedWithoutAProbe) {
  Open();
  network.faults.drop = 1;
  Post(Operation::kWrite, kLong);
  network.RunFor(20us);
  const uint32_t first = SentBy(host_a).front().packet.beth.bsn;
  network.faults.drop = 0;
  host_b.Deschedule(1ms);
  wire::Packet status = b.qp->NewPacket(Opcode::kBulkStatus, wire::Psn(kNext));
  status.service = wire::Service::kBulk;
  status.seth = {.expected = first, .span = 256, .window = 256};
  host_b.Send(b.qp->flow(), status, 1, [](MutableBytes bitmap) {
    bitmap[0] = 1;
    return true;
  });
  network.RunFor(30us);
  EXPECT_EQ(host_a.counters[kBulkProbes], 0);
  EXPECT_THAT(OpcodesFrom(host_a), testing::Contains(Opcode::kBulkResync));
}

TEST_F(Bulk, AnAtomicThatStallsIsExecutedOnceTheStallEnds) {
  Open({.timeout = 0});
  host_b.memory.StallNextLoad();
  Post(Operation::kWrite, 8, kLong);
  Post(Operation::kFetchAdd, 8);
  Run();
  ASSERT_EQ(a.sent.size(), 1);
  host_b.memory.EndStall();
  b.qp->OnResumed(network.now());
  b.qp->EndReceiveBatch();
  Run();
  EXPECT_EQ(a.sent.size(), 2);
  EXPECT_EQ(host_b.counters[kRxAtomicRequests], 1);
}

TEST_F(Bulk, PacketsThatAStallKeepsFromBeingBuiltAreNotLost) {
  Open();
  host_a.memory.StallNextLoad();
  Post(Operation::kWrite, kLong);
  network.RunFor(100us);
  host_a.memory.EndStall();
  a.Wake();
  Run();
  EXPECT_TRUE(Copied(0, kLong));
  EXPECT_EQ(host_a.counters[kBulkRetransmittedPkts] + host_a.counters[kBulkProbes], 0);
}

TEST_F(Bulk, ALostRnrNakIsNoticedWhileLaterRequestsKeepTheLegBusy) {
  Open({.timeout = 20});
  network.lose = [left = 1](const Network::Record& sent) mutable {
    return sent.packet.opcode == Opcode::kAcknowledge && left-- > 0;
  };
  network.PortTo(kAddressB);
  network.keeps_log = false;
  Post(Operation::kSend, kLong);
  for (int i = 0; i < 100; ++i) Post(Operation::kWrite, 1000 * kMtu);
  network.RunFor(1ms);
  b.PostReceive(0, {Host::Sge(0, kLong)});
  EXPECT_TRUE(network.RunUntil([&] { return !a.sent.empty(); }, 10ms));
}

TEST_F(Bulk, TheLegResumesUnderTrafficAfterAnOutage) {
  Open({.timeout = 13});
  network.faults.drop = 1;
  a.sent.on_push = [this](const ibv_wc&) { Post(Operation::kWrite, kLong); };
  Post(Operation::kWrite, kLong);
  network.RunFor(100ms);
  network.faults.drop = 0;
  network.keeps_log = false;
  const uint64_t before = host_a.counters[kBulkSentPkts];
  EXPECT_TRUE(network.RunUntil([&] { return host_a.counters[kBulkSentPkts] > before; }, 70ms));
}

TEST_F(Bulk, ALostStandardResponseBeforeBulkDataNeedsNoTimeout) {
  Open({.timeout = 20});
  Lose(host_b, kNext);
  Post(Operation::kFetchAdd, 8);
  network.RunFor(5us);
  Post(Operation::kWrite, kLong, kLong);
  network.RunFor(50ms);
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
}

TEST_P(BulkOperation, ResyncsWhenOneEndHasBeenReset) {
  Open();
  for (Endpoint* restarted : {&b, &a}) {
    Post(GetParam(), 100 * kMtu);
    Post(Operation::kWrite, kLong);
    Run();
    const ibv_qp_attr before = restarted->qp->Query();
    restarted->MoveTo(IBV_QPS_RESET);
    ConnectOneEnd(*restarted, restarted == &a ? b : a,
                  {.psn = restarted == &a ? before.sq_psn : before.rq_psn});
    const uint64_t resyncs = host_a.counters[kBulkResyncs] + host_b.counters[kBulkResyncs];
    const uint64_t offset = restarted == &a ? 200 * kMtu : 600 * kMtu;
    Post(GetParam(), 400 * kMtu, offset);
    Run();
    EXPECT_TRUE(Copied(offset, size_t{400} * kMtu));
    EXPECT_GT(host_a.counters[kBulkResyncs] + host_b.counters[kBulkResyncs], resyncs);
  }
  EXPECT_THAT(Statuses(a.sent), testing::AllOf(testing::SizeIs(6), testing::Each(IBV_WC_SUCCESS)));
}

TEST_F(Bulk, LaterRequestsWaitForTheData) {
  Open();
  b.PostReceive(0, {Host::Sge(kLong, 8)});
  KeepLosing(kNext + 2);
  Post(Operation::kWrite, kLong);
  Post(Operation::kSend, 8);
  Post(Operation::kFetchAdd, 8, size_t{2} * kLong);
  Post(Operation::kRead, 8, size_t{3} * kLong);
  network.RunFor(1ms);
  EXPECT_THAT(b.received, IsEmpty());
  EXPECT_EQ(host_b.counters[kRxAtomicRequests] + host_b.counters[kRxReadRequests], 0);
  losing = false;
  Run();
  EXPECT_THAT(Statuses(a.sent), testing::AllOf(testing::SizeIs(4), testing::Each(IBV_WC_SUCCESS)));
  EXPECT_EQ(host_a.counters[kRetransmittedPkts], 0);
}

TEST_F(Bulk, ALaterWriteToTheSamePlaceWins) {
  Open();
  Lose(host_a, kNext + 2);
  Post(Operation::kWrite, kLong, kLong);
  Post(Operation::kWrite, kLong);
  a.sends.slots.front().request.remote.address = Memory::kBase;
  Run();
  EXPECT_EQ(host_a.counters[kBulkRetransmittedPkts], 1);
  EXPECT_TRUE(Copied(0, kLong));
}

TEST_F(Bulk, TimeWaitAnswersAProbe) {
  Open();
  roce::TimeWait time_wait;
  time_wait.Add(network.now(), b.qp->number(),
                b.qp->time_wait_entry().value_or(roce::TimeWait::Entry{}));
  wire::Packet probe = a.qp->NewPacket(Opcode::kBulkResync, Psn(0));
  probe.service = wire::Service::kBulk;
  ASSERT_TRUE(time_wait.Answer(network.now(), a.qp->flow(), probe, host_b));
  EXPECT_EQ(network.log.back().packet.psn, kNext - 1);
}

}  // namespace
}  // namespace verbsd::sim
