#include "tests/harness/sim/script.h"

// RC's error completions and events, and the flush after each.
namespace verbsd::sim {
namespace {

using enum Opcode;

class RcError : public ScriptedTest<IBV_QPT_RC> {
 protected:
  // Posts a valid WR before and after the bad one, and expects success, `status` and a flush.
  void ExpectFailure(ibv_wc_status status, const std::function<void()>& post_bad) {
    Post(Operation::kWrite, 0);
    post_bad();
    Post(Operation::kWrite, 0);
    a.PostReceive(0, {});
    Run();
    EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, status, IBV_WC_WR_FLUSH_ERR));
    EXPECT_THAT(Statuses(a.received), ElementsAre(IBV_WC_WR_FLUSH_ERR));
    EXPECT_EQ(a.qp->state(), IBV_QPS_ERR);
    EXPECT_NE(a.failure, "");
  }

  void ExpectResponderFailed(ibv_event_type event) {
    EXPECT_THAT(b.events, ElementsAre(event));
    EXPECT_EQ(b.qp->state(), IBV_QPS_ERR);
    EXPECT_TRUE(host_b.memory.bytes == initial_memory_b);
  }
};

using ConnectedRcError = Connected<RcError>;

class RemoteOperation : public ConnectedRcError, public testing::WithParamInterface<Operation> {};
INSTANTIATE_TEST_SUITE_P(Each, RemoteOperation,
                         testing::Values(Operation::kWrite, Operation::kRead, Operation::kFetchAdd,
                                         Operation::kCompareSwap, Operation::kAtomicWrite));

TEST_P(RemoteOperation, WithABadKeyIsDenied) {
  ExpectFailure(IBV_WC_REM_ACCESS_ERR, [&] { Post(GetParam(), 8, 0, Host::kBadKey); });
  ExpectResponderFailed(IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_EQ(host_b.counters[PortCounter::kRespRemoteAccessErrors], 1);
}

TEST_P(RemoteOperation, OnARegionWithoutTheRightIsDenied) {
  host_b.AddRegion(MemoryKey{0x700}, IBV_ACCESS_LOCAL_WRITE, 0, 64);
  ExpectFailure(IBV_WC_REM_ACCESS_ERR, [&] { Post(GetParam(), 8, 0, MemoryKey{0x700}); });
  ExpectResponderFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(RemoteOperation, OnUnmappedMemoryIsDenied) {
  host_b.memory.unmapped_from = Memory::kBase;
  ExpectFailure(IBV_WC_REM_ACCESS_ERR, [&] { Post(GetParam(), 8); });
  ExpectResponderFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_P(RemoteOperation, WithABadLocalKeyFailsLocally) {
  ExpectFailure(IBV_WC_LOC_PROT_ERR, [&] {
    Post(GetParam(), 8);
    a.sends.slots.back().sges[0].lkey += 1;
  });
}

TEST_P(RemoteOperation, OnUnmappedLocalMemoryFailsLocally) {
  host_a.memory.unmapped_from = Memory::kBase;
  ExpectFailure(IBV_WC_LOC_PROT_ERR, [&] { Post(GetParam(), 8); });
}

TEST_F(RcError, AnOperationThatTheQpForbidsIsInvalid) {
  Connect(a, b, {.access = IBV_ACCESS_REMOTE_WRITE});
  ExpectFailure(IBV_WC_REM_INV_REQ_ERR, [&] { Post(Operation::kRead, 8); });
  ExpectResponderFailed(IBV_EVENT_QP_REQ_ERR);
}

TEST_F(ConnectedRcError, AMisalignedAtomicIsInvalid) {
  ExpectFailure(IBV_WC_REM_INV_REQ_ERR, [&] { Post(Operation::kFetchAdd, 8, 4); });
  ExpectResponderFailed(IBV_EVENT_QP_REQ_ERR);
}

TEST_F(RcError, AReadToAResponderWithNoResourcesIsInvalid) {
  Connect(a, b, {.rd_atomic = 0});
  ExpectFailure(IBV_WC_REM_INV_REQ_ERR, [&] { Post(Operation::kRead, 8); });
}

TEST_F(RcError, AWriteThatOverrunsItsRegionChangesNothing) {
  host_b.AddRegion(MemoryKey{0x700}, IBV_ACCESS_REMOTE_WRITE, 0, size_t{3} * kMtu);
  Connect(a, b);
  ExpectFailure(IBV_WC_REM_ACCESS_ERR,
                [&] { Post(Operation::kWrite, 3 * kMtu + 1, 0, MemoryKey{0x700}); });
  ExpectResponderFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_F(RcError, AMemoryFaultFailsTheFirstWriteThatWasNotPlaced) {
  host_b.memory.unmapped_from = Memory::kBase + 24;
  Connect(a, b);
  for (uint64_t i = 0; i < 5; ++i) Post(Operation::kWrite, 8, 8 * i);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_SUCCESS,
                                            IBV_WC_REM_ACCESS_ERR, IBV_WC_WR_FLUSH_ERR));
  EXPECT_TRUE(Copied(0, 24));
}

TEST_F(ConnectedRcError, ANakDoesNotOvertakeAnEarlierReadResponse) {
  Post(Operation::kRead, 60 * kMtu);
  Post(Operation::kWrite, 8, 0, Host::kBadKey);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_REM_ACCESS_ERR));
}

TEST_F(ConnectedRcError, ARetransmissionChecksItsKeyAgain) {
  Lose(host_a, kPsn);
  Post(Operation::kWrite, 8);
  network.RunFor(1ms);
  host_a.keys.RemoveRegion(Host::kKey);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_LOC_PROT_ERR));
}

TEST_F(ConnectedRcError, AProbeThatFailsCompletesItsRequestWithoutATimeout) {
  Lose(host_a, kPsn);
  Post(Operation::kWrite, 8);
  network.RunFor(5us);
  host_a.keys.RemoveRegion(Host::kKey);
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_LOC_PROT_ERR));
  EXPECT_EQ(host_a.counters[PortCounter::kLocalAckTimeoutErr], 0);
}

TEST_F(RcError, AReadThatFailsIsReportedHoweverManyWaitBehindIt) {
  host_b.memory.unmapped_from = Memory::kBase;
  Connect(a, b, {.rd_atomic = 16});
  host_b.Deschedule(100us);
  for (int i = 0; i < 16; ++i) Post(Operation::kRead, 8);
  network.RunFor(1ms);
  ASSERT_EQ(a.sent.size(), 16);
  EXPECT_EQ(a.sent[0].status, IBV_WC_REM_ACCESS_ERR);
  ExpectResponderFailed(IBV_EVENT_QP_ACCESS_ERR);
}

TEST_F(ConnectedRcError, AStaleDuplicateReadDoesNotFailTheResponder) {
  Post(Operation::kRead, 8);
  Run();
  host_b.keys.RemoveRegion(Host::kKey);
  Inject(a, SentBy(host_a)[0].packet);
  EXPECT_EQ(b.qp->state(), IBV_QPS_RTS);
  EXPECT_EQ(SentBy(host_b).size(), 1);
}

TEST_F(ConnectedRcError, AShortReceiveFailsBothEnds) {
  b.PostReceive(0, {Host::Sge(0, kMtu)});
  b.PostReceive(1, {Host::Sge(0, kMtu)});
  ExpectFailure(IBV_WC_REM_INV_REQ_ERR, [&] { Post(Operation::kSend, kMtu + 1); });
  EXPECT_THAT(Statuses(b.received), ElementsAre(IBV_WC_LOC_LEN_ERR, IBV_WC_WR_FLUSH_ERR));
  EXPECT_THAT(b.events, IsEmpty());
}

TEST_F(ConnectedRcError, AReceiveWithABadKeyIsAnOperationalError) {
  b.PostReceive(0, {{Memory::kBase, 8, ToInteger(Host::kBadKey)}});
  ExpectFailure(IBV_WC_REM_OP_ERR, [&] { Post(Operation::kSend, 8); });
  EXPECT_THAT(Statuses(b.received), ElementsAre(IBV_WC_LOC_PROT_ERR));
}

TEST_F(RcError, RunsOutOfRnrRetries) {
  Connect(a, b, {.rnr_retry = 2});
  ExpectFailure(IBV_WC_RNR_RETRY_EXC_ERR, [&] { Post(Operation::kSend, 8); });
  EXPECT_EQ(host_b.counters[PortCounter::kOutOfBuffer], 3);
  EXPECT_EQ(b.qp->state(), IBV_QPS_RTS);
}

TEST_F(RcError, RunsOutOfRetries) {
  Connect(a, b, {.retry_count = 3});
  network.lose = [&](const Network::Record& sent) { return sent.packet.psn > kPsn; };
  ExpectFailure(IBV_WC_RETRY_EXC_ERR, [&] { Post(Operation::kWrite, 8); });
  EXPECT_EQ(host_a.counters[PortCounter::kLocalAckTimeoutErr], 4);
}

TEST_F(RcError, AResponseOfTheWrongKindOrSizeIsBad) {
  for (const auto& [opcode, size] : {std::pair{kAtomicAcknowledge, 0}, {kReadResponseOnly, 12}}) {
    ConnectOneEnd(a, b, {});
    Post(Operation::kRead, 8);
    network.RunFor(100us);
    host_b.Send(host_b.FlowTo(host_a),
                {.opcode = opcode, .destination_qp = a.qp->number(), .psn = kPsn}, size,
                [](MutableBytes) { return true; });
    Run();
    EXPECT_EQ(a.sent.back().status, IBV_WC_BAD_RESP_ERR);
    a.MoveTo(IBV_QPS_RESET);
  }
  EXPECT_EQ(a.sent.size(), 2);
}

TEST_F(ConnectedRcError, FlushingKeepsToItsBudget) {
  a.MoveTo(IBV_QPS_ERR);
  for (int i = 0; i < 50; ++i) Post(Operation::kWrite, 0);
  EXPECT_EQ(a.qp->Transmit(network.now(), 10), 10);
  EXPECT_EQ(a.sent.size(), 10);
  Run();
  EXPECT_EQ(a.sent.size(), 50);
}

struct BadSequence {
  const char* name;
  std::vector<std::pair<Opcode, size_t>> packets;  // The last is the invalid one.
};

class Sequence : public ConnectedRcError, public testing::WithParamInterface<BadSequence> {};
INSTANTIATE_TEST_SUITE_P(
    Each, Sequence,
    testing::Values(BadSequence{"MiddleWithoutFirst", {{kWriteMiddle, 1024}}},
                    BadSequence{"FirstTwice", {{kWriteFirst, 1024}, {kWriteFirst, 1024}}},
                    BadSequence{"SendInsideWrite", {{kWriteFirst, 1024}, {kSendLast, 8}}},
                    BadSequence{"ReadInsideWrite", {{kWriteFirst, 1024}, {kReadRequest, 0}}},
                    BadSequence{"ShortFirst", {{kWriteFirst, 512}}},
                    BadSequence{"AboveTheMtu", {{kWriteOnly, 2048}}},
                    BadSequence{"EndsEarly", {{kWriteFirst, 1024}, {kWriteLast, 8}}},
                    BadSequence{"RunsOn", {{kWriteFirst, 1024}, {kWriteMiddle, 1024}}}),
    [](const auto& test) { return test.param.name; });

TEST_P(Sequence, IsAnInvalidRequest) {
  b.PostReceive(0, {Host::Sge(0, 4096)});
  uint32_t psn = kPsn;
  for (const auto& [opcode, size] : GetParam().packets) {
    wire::Packet packet = a.qp->NewPacket(opcode, Psn(psn++));
    packet.reth = {Memory::kBase, Host::kKey, 2048};
    Inject(a, packet, size);
  }
  EXPECT_EQ(network.log.back().packet.aeth.syndrome,
            wire::Aeth::Nak(wire::NakCode::kInvalidRequest));
  EXPECT_EQ(network.log.back().packet.psn, psn - 1);
  EXPECT_EQ(b.qp->state(), IBV_QPS_ERR);
}

TEST_F(RcError, PacketsThatAreNotForTheQpAreCountedAndChangeNothing) {
  ConnectOneEnd(a, b, {});
  const wire::Packet write = a.qp->NewPacket(kWriteOnly, Psn(kPsn));
  Inject(a, write);
  EXPECT_EQ(host_b.counters[PortCounter::kDropQpState], 1);

  ConnectOneEnd(b, a, {});
  Host stranger(network, AddressOf(3));
  stranger.Send(stranger.FlowTo(host_b), write);
  wire::Packet unreliable = write;
  unreliable.service = wire::Service::kUc;
  Inject(a, unreliable);
  Inject(a, a.qp->NewPacket(kAcknowledge, Psn(kPsn)));
  EXPECT_EQ(host_b.counters[PortCounter::kDropWrongPeer], 1);
  EXPECT_EQ(host_b.counters[PortCounter::kDropWrongService], 1);
  EXPECT_EQ(host_b.counters[PortCounter::kDropStaleResponse], 1);
  EXPECT_EQ(b.qp->Query().rq_psn, kPsn);
}

// Sends `packet` as a bulk leg packet, with sequence numbers close enough to be accepted.
void SendOnBulkLeg(Endpoint& from, wire::Packet packet, uint32_t size, uint32_t bsn) {
  Rng& rng = from.host.network.rng;
  const auto near = [&] {
    return rng.Chance(0.05) ? rng.Between(0, wire::kPsnMask) : bsn + rng.Between(0, 4) - 1;
  };
  const auto byte = [&](uint32_t most) { return static_cast<uint8_t>(rng.Between(0, most)); };
  packet.service = wire::Service::kBulk;
  if (rng.Chance(0.4)) packet.opcode = kBulkStatus;
  packet.psn += rng.Between(0, 2);
  packet.beth = {byte(2), near()};
  packet.seth = {.expected = rng.Chance(0.8) ? rng.Between(0, 20) : near(),
                 .echo = static_cast<wire::Seth::Echo>(byte(3)),
                 .duplicates = byte(255),
                 .span = static_cast<uint16_t>(rng.Bits() >> rng.Between(48, 63)),
                 .window = static_cast<uint16_t>(rng.Bits() >> rng.Between(48, 63))};
  if (!wire::Carries(packet.service, packet.opcode)) return;
  from.host.Send(from.qp->flow(), packet, size, [&](MutableBytes out) {
    std::ranges::generate(out, [&] { return byte(255); });
    return true;
  });
}

// Whatever a peer sends, memory outside the one region that it may use stays as it was.
TEST(HostilePeer, CannotReachBeyondItsRegion) {
  constexpr MemoryKey kRkey{0x700};
  constexpr uint64_t kStart = 8192, kLength = 4096;
  PortCounters total;
  const uint64_t passed = ForEachSeed(300, [&](uint64_t seed) {
    Network network(seed);
    Rng& rng = network.rng;
    Host attacker(network, kAddressA, 64);
    Host victim(network, kAddressB, 32768);
    victim.AddRegion(kRkey, Connection{}.access, kStart, kLength);
    victim.bulk_pool.emplace(8);
    const double leg_chance = rng.Between(0, 2) / 2.0;
    uint32_t bsn = 0;
    network.lose = [&](const Network::Record& sent) {
      if (sent.source == kAddressB && sent.packet.opcode == kBulkStatus) {
        bsn = sent.packet.seth.expected;
      }
      return false;
    };
    Buffer expected = victim.memory.bytes;
    const ibv_qp_type type = rng.Chance(0.7) ? IBV_QPT_RC : IBV_QPT_UC;
    Endpoint& from = attacker.AddEndpoint(type);
    Endpoint& to = victim.AddEndpoint(type);
    ConnectOneEnd(from, to, {});
    for (uint32_t i = 0; i < 200; ++i) {
      if (to.qp->state() == IBV_QPS_ERR) to.MoveTo(IBV_QPS_RESET);
      if (to.qp->state() == IBV_QPS_RESET) {
        ConnectOneEnd(to, from, {.mtu = IBV_MTU_256});
        bsn = 0;
      }
      // The victim's own requests give forged responses and statuses something to act on.
      const bool reads = type == IBV_QPT_RC && rng.Chance(0.5);
      if (rng.Chance(0.1)) {
        to.Post({.operation = reads ? Operation::kRead : Operation::kWrite},
                {Host::Sge(kStart, kLength)});
      }
      wire::Packet packet = from.qp->NewPacket(
          static_cast<Opcode>(rng.Between(0, 31)),
          Psn(to.qp->Query().rq_psn) + rng.Between(0, 4) / 2 - 1 + rng.Between(0, 1));
      const uint32_t size = packet.is(wire::kHasPayload)
                                ? std::array{8U, 256U, rng.Between(0, 300)}[rng.Between(0, 2)]
                                : 0;
      const uint64_t address = Memory::kBase + kStart + (rng.Chance(0.5) ? 0 : kLength) +
                               8 * uint64_t{rng.Between(0, 128)} - 512;
      packet.reth = {address, kRkey,
                     std::array{size, 512U, ~0U, rng.Between(0, 8192)}[rng.Between(0, 3)]};
      packet.atomic = {address, kRkey, rng.Bits(), rng.Bits()};
      packet.aeth.syndrome = static_cast<uint8_t>(rng.Bits());
      if (rng.Chance(leg_chance)) {
        SendOnBulkLeg(from, packet, size, bsn);
      } else if (wire::Carries(packet.service, packet.opcode)) {
        attacker.Send(from.qp->flow(), packet, size, [](MutableBytes) { return true; });
      }
      if (rng.Chance(0.5)) network.RunFor(50us);
    }
    network.RunFor(1s);
    std::ranges::copy(victim.memory.At(Memory::kBase + kStart, kLength), &expected[kStart]);
    ASSERT_TRUE(victim.memory.bytes == expected);
    total += victim.counters;
  });
  if (passed < 300) return;
  using enum PortCounter;
  ExpectNonzero(total, {kBulkPlacedPkts, kBulkHeldPkts, kBulkResyncs, kBulkRetransmittedPkts});
}

}  // namespace
}  // namespace verbsd::sim
