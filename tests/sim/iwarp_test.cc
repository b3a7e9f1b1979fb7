#include <gmock/gmock.h>

#include "tests/harness/sim/iwarp_rig.h"
#include "tests/harness/sim/refusal.h"
#include "tests/harness/sim/workload.h"

// Tests of iWARP QPs on a stream that splits, stalls and ends as a seed dictates.
namespace verbsd::sim {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

void ChooseOptions(Rng& rng, IwarpPair& pair) {
  for (IwarpEnd* end : {&pair.a, &pair.b}) {
    end->options = {
        .crc = rng.Chance(0.6), .markers = rng.Chance(0.3), .peer_to_peer = rng.Chance(0.7)};
    end->terms = {static_cast<uint16_t>(rng.Between(1, 20)),
                  static_cast<uint16_t>(rng.Between(1, 20))};
  }
  if (rng.Chance(0.8)) return;
  // MPA revision 1 does not negotiate IRD and ORD, so the applications must agree on them.
  pair.a.options.mpa_revision = 1;
  pair.b.terms = {pair.a.terms.ord, pair.a.terms.ird};
}

// Clears ready-to-receive (RTR) options in an MPA request, as if the initiator lacked them.
auto OfferOnlyRtr(bool write, bool read, bool send) {
  return [=](std::deque<uint8_t>& request) {
    constexpr size_t kRevision = 17, kIrd = 20, kOrd = 22;
    if (request[kRevision] != 2) return;
    request[kIrd] &= send ? 0xff : 0xbf;
    request[kOrd] &= (write ? 0x80 : 0) | (read ? 0x40 : 0) | 0x3f;
  };
}

struct Scenario {
  explicit Scenario(uint64_t seed) : network(seed) {}

  Network network;
  CheckedHost a{network, kAddressA}, b{network, kAddressB};
  IwarpPair pair{a.host, b.host};
};

TEST(IwarpSimulation, EveryRequestCompletesOnceInOrderWithExactData) {
  ForEachSeed(300, [](uint64_t seed) {
    Scenario scenario(seed);
    auto& [network, a, b, first] = scenario;
    Rng& rng = network.rng;
    IwarpPair second(a.host, b.host);
    std::deque<Workload> workloads;
    for (IwarpPair* pair : {&first, &second}) {
      ChooseOptions(rng, *pair);
      const bool write = rng.Chance(0.4), read = rng.Chance(0.5);
      pair->Connect(OfferOnlyRtr(write, read, rng.Chance(0.5)));
      workloads.emplace_back(a, pair->a, b, pair->b, 1400, true);
      workloads.emplace_back(b, pair->b, a, pair->a, 1400, true);
    }
    for (int round = 0; round < 2; ++round) {
      for (Workload& workload : workloads) workload.PostSome(rng.Between(0, 25));
      first.pipe.stalled = rng.Chance(0.3);
      network.RunFor(50ms);
      first.pipe.Resume();
      EXPECT_TRUE(
          network.RunUntil([&] { return std::ranges::all_of(workloads, &Workload::finished); }));
    }
    // An orderly close loses nothing that has completed.
    first.a.qp.Close();
    network.RunFor(5s);
    EXPECT_EQ(first.b.qp.state(), IBV_QPS_ERR);
    EXPECT_EQ(second.b.qp.state(), IBV_QPS_RTS);
    EXPECT_THAT(first.a.events, IsEmpty());
    EXPECT_TRUE(a.host.memory.bytes == a.expected);
    EXPECT_TRUE(b.host.memory.bytes == b.expected);
  });
}

// Posts requests that copy memory from one host to the same place on the other.
void PostCopies(IwarpEnd& end, uint64_t offset, uint64_t count) {
  Rng& rng = end.host.network.rng;
  for (uint64_t id = 0; id < count; ++id, offset += 20'000) {
    const ibv_sge sge = Host::Sge(offset, rng.Between(0, 20'000));
    end.PostReceive(id, {});
    end.Post({.wr_id = id,
              .operation = rng.Chance(0.3)   ? Operation::kRead
                           : rng.Chance(0.3) ? Operation::kWriteWithImmediate
                                             : Operation::kWrite,
              .flags = IBV_SEND_SIGNALED,
              .remote = {sge.addr, Host::kKey}},
             {sge});
  }
}

void EndAtRandom(Rng& rng, IwarpPair& pair) {
  IwarpEnd& end = rng.Chance(0.5) ? pair.a : pair.b;
  switch (rng.Between(0, 5)) {
    case 0:
      return pair.pipe.Break(rng.Chance(0.5) ? ECONNRESET : ETIMEDOUT);
    case 1:
      return end.qp.Close();
    case 2:
      return (void)RefusalOf([&] { end.qp.Modify({.qp_state = IBV_QPS_SQE}, IBV_QP_STATE); });
    case 3:
      return end.qp.Modify({.qp_state = IBV_QPS_ERR}, IBV_QP_STATE);
    case 4:
      end.host.memory.unmapped_from = Memory::kBase + rng.Between(0, 400'000);
      return pair.b.qp.Close();
    default:
      pair.pipe.stalled = true;
      pair.a.qp.Close();
      pair.b.qp.Close();
  }
}

TEST(IwarpSimulation, HoweverItEndsEachRequestCompletesOnceAndNoByteIsWrong) {
  PortCounters total;
  const uint64_t passed = ForEachSeed(500, [&](uint64_t seed) {
    Scenario scenario(seed);
    auto& [network, a, b, pair] = scenario;
    Rng& rng = network.rng;
    ChooseOptions(rng, pair);
    pair.a.options.crc = true;
    pair.Connect();
    if (rng.Chance(0.2)) {
      pair.pipe.corrupt_byte = pair.pipe.directions[0].log.size() + rng.Between(0, 30'000);
    }
    PostCopies(pair.a, 0, 10);
    PostCopies(pair.b, 200'000, 10);
    for (uint32_t ways = rng.Between(1, 2); ways > 0; --ways) {
      network.RunFor(Duration(1U << rng.Between(10, 22)));
      EndAtRandom(rng, pair);
    }
    network.RunFor(100s);

    for (IwarpEnd* end : {&pair.a, &pair.b}) {
      EXPECT_EQ(end->qp.state(), IBV_QPS_ERR);
      EXPECT_EQ(end->qp.deadline(), kNever);
      EXPECT_LE(end->events.size(), 1);
      for (const auto* queue : {&end->sent, &end->received}) {
        ASSERT_EQ(queue->size(), 10);
        for (uint64_t id = 0; id < 10; ++id) EXPECT_EQ((*queue)[id].wr_id, id);
        EXPECT_TRUE(
            std::ranges::is_partitioned(*queue, [](const ibv_wc& wc) { return !wc.status; }));
      }
    }
    for (size_t i = 0; i < 400'000; ++i) {
      for (const uint8_t byte : {a.host.memory.bytes[i], b.host.memory.bytes[i]}) {
        if (byte != a.expected[i] && byte != b.expected[i]) FAIL() << "byte " << i;
      }
    }
    for (const CheckedHost* side : {&a, &b}) total += side->host.counters;
  });
  if (passed < 500) return;
  using enum PortCounter;
  ExpectNonzero(total, {kConnectionsLost, kSentMpaCrc, kRcvdMpaCrc, kRcvdRdmapCatastrophic,
                        kRcvdDdpCatastrophic});
}

// With no CRC, a changed byte reaches the checks of DDP and RDMAP.
TEST(IwarpSimulation, NoGarbageReachesMemoryOutsideThePeersRegion) {
  ForEachSeed(500, [](uint64_t seed) {
    Scenario scenario(seed);
    auto& [network, a, b, pair] = scenario;
    pair.a.options.crc = pair.b.options.crc = false;
    b.host.keys.RemoveRegion(Host::kKey);
    b.host.AddRegion(Host::kKey, Connection{}.access, 0, 100'000);
    pair.Connect();
    pair.pipe.corrupt_byte = pair.pipe.directions[0].log.size() + network.rng.Between(0, 40);
    for (uint64_t id = 0; id < 5; ++id) pair.b.PostReceive(id, {});
    PostCopies(pair.a, 0, 5);
    network.RunFor(5s);
    ASSERT_TRUE(
        std::equal(&b.expected[100'000], &b.expected.back(), &b.host.memory.bytes[100'000]));
  });
}

class Iwarp : public testing::Test, public Scenario {
 protected:
  Iwarp() : Scenario(1) { pair.pipe.capacity = pair.pipe.segment_size = 1460; }

  static void Post(IwarpEnd& end, Operation operation, uint32_t length,
                   MemoryKey key = Host::kKey) {
    end.Post({.operation = operation, .flags = IBV_SEND_SIGNALED, .remote = {Memory::kBase, key}},
             {Host::Sge(500'000, length)});
  }
};

TEST_F(Iwarp, AResponderSendsOnlyAfterTheRtr) {
  pair.Connect();
  pair.pipe.stalled = true;
  const size_t reply = pair.pipe.directions[1].log.size();
  Post(pair.b, Operation::kWrite, 8);
  network.RunFor(5s);
  EXPECT_EQ(pair.pipe.directions[1].log.size(), reply);
  pair.pipe.Resume();
  network.RunFor(100ms);
  EXPECT_THAT(Statuses(pair.b.sent), ElementsAre(IBV_WC_SUCCESS));
}

TEST_F(Iwarp, AnRtrThatNeverComesEndsTheConnection) {
  pair.Connect();
  pair.pipe.stalled = true;
  network.RunFor(31s);
  EXPECT_THAT(pair.b.events, ElementsAre(IBV_EVENT_QP_FATAL));
  EXPECT_THAT(pair.b.failure, HasSubstr("ready to receive"));
}

TEST_F(Iwarp, WithoutAnRtrAResponderWaitsAWhileForTheFirstFpdu) {
  pair.a.options.mpa_revision = 1;
  pair.Connect();
  Post(pair.b, Operation::kWrite, 8);
  network.RunFor(400ms);
  EXPECT_THAT(pair.b.sent, IsEmpty());
  network.RunFor(200ms);
  EXPECT_THAT(Statuses(pair.b.sent), ElementsAre(IBV_WC_SUCCESS));
}

TEST_F(Iwarp, ReadsKeepWithinOrdAndOneTooManyIsTerminated) {
  pair.a.options.mpa_revision = 1;
  pair.a.terms.ord = 3;
  pair.b.terms.ird = 2;
  pair.Connect();
  for (int i = 0; i < 4; ++i) Post(pair.a, Operation::kRead, 100'000);
  network.RunFor(1s);
  EXPECT_EQ(a.host.counters[PortCounter::kSentPkts], 3);
  EXPECT_THAT(Statuses(pair.a.sent), ElementsAre(IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR,
                                                 IBV_WC_REM_INV_REQ_ERR, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(Iwarp, AResponderThatPostsAndAtOnceClosesStillSends) {
  pair.Connect();
  Post(pair.b, Operation::kWrite, 8);
  pair.b.qp.Close();
  network.RunFor(1s);
  EXPECT_THAT(Statuses(pair.b.sent), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_EQ(pair.a.qp.state(), IBV_QPS_ERR);
}

TEST_F(Iwarp, ClosingFlushesSoonThoughThePeerIsSilent) {
  pair.Connect();
  network.RunFor(100ms);
  pair.pipe.stalled = true;
  for (IwarpEnd* end : {&pair.a, &pair.b}) end->PostReceive(0, {});
  Post(pair.b, Operation::kRead, 8);
  network.RunFor(1ms);
  for (IwarpEnd* end : {&pair.a, &pair.b}) end->qp.Close();
  network.RunFor(150ms);
  EXPECT_THAT(Statuses(pair.a.received), ElementsAre(IBV_WC_WR_FLUSH_ERR));
  EXPECT_THAT(pair.b.sent, IsEmpty()) << "a request in progress gets longer";
  network.RunFor(1s);
  EXPECT_THAT(Statuses(pair.b.sent), ElementsAre(IBV_WC_WR_FLUSH_ERR));
  network.RunFor(60s);
  for (IwarpEnd* end : {&pair.a, &pair.b}) EXPECT_THAT(end->events, IsEmpty());
}

// With no RTR on offer, each end takes the other for siw.
class IwarpWithSiw : public Iwarp {
 protected:
  IwarpWithSiw() { pair.a.options.peer_to_peer = false; }

  void CloseAfterAWriteFrom(IwarpEnd& sender, IwarpEnd& closer) {
    pair.Connect();
    network.RunFor(100ms);
    Post(sender, Operation::kWrite, 100);
    network.RunFor(100ms);
    pair.pipe.stalled = true;
    closer.qp.Close();
  }
};

TEST_F(IwarpWithSiw, TheCloseWaitsForTheResponseToAProbe) {
  CloseAfterAWriteFrom(pair.b, pair.a);
  network.RunFor(5s);
  EXPECT_EQ(pair.a.qp.state(), IBV_QPS_ERR);
  EXPECT_FALSE(pair.pipe.directions[0].closed);
  pair.pipe.Resume();
  network.RunFor(100ms);
  EXPECT_EQ(pair.b.qp.state(), IBV_QPS_ERR);
  EXPECT_THAT(pair.b.events, IsEmpty());
}

TEST_F(IwarpWithSiw, WithNoRoomForAProbeTheCloseWaitsAWhile) {
  pair.a.terms.ird = 0;
  CloseAfterAWriteFrom(pair.a, pair.b);
  network.RunFor(90ms);
  EXPECT_FALSE(pair.pipe.directions[1].closed);
  network.RunFor(20ms);
  EXPECT_TRUE(pair.pipe.directions[1].closed);
}

TEST_F(IwarpWithSiw, ATerminateWaitsForTheResponseToTheFirstProbe) {
  pair.Connect();
  pair.a.qp.Modify({.qp_state = IBV_QPS_SQE}, IBV_QP_STATE);
  ASSERT_TRUE(network.RunUntil([&] { return pair.b.qp.state() == IBV_QPS_ERR; }));
  EXPECT_EQ(b.host.counters[PortCounter::kSentPkts], 1);
  EXPECT_EQ(b.host.counters[PortCounter::kRcvdRdmapCatastrophic], 1);
}

TEST_F(IwarpWithSiw, AFirstProbeThatIsNeverAnsweredEndsTheConnection) {
  pair.Connect();
  pair.pipe.stalled = true;
  network.RunFor(31s);
  EXPECT_THAT(pair.a.events, ElementsAre(IBV_EVENT_QP_FATAL));
  EXPECT_THAT(pair.a.failure, HasSubstr("never answered"));
}

TEST_F(Iwarp, AFullSendQueueDrainsWithNoInputFromThePeer) {
  pair.pipe.capacity = 1 << 20;
  pair.Connect();
  network.RunFor(100ms);
  pair.pipe.stalled = true;
  for (int i = 0; i < 200; ++i) Post(pair.a, Operation::kWrite, 0);
  network.RunFor(1s);
  EXPECT_EQ(pair.a.sent.size(), 200);
}

TEST_F(Iwarp, AReadWithNoOrdFails) {
  pair.a.terms.ord = 0;
  pair.Connect();
  Post(pair.a, Operation::kRead, 8);
  network.RunFor(1s);
  EXPECT_THAT(Statuses(pair.a.sent), ElementsAre(IBV_WC_LOC_QP_OP_ERR));
}

TEST_F(Iwarp, ResponsesAndRequestsTakeTurns) {
  pair.Connect();
  for (int i = 0; i < 40; ++i) Post(pair.b, Operation::kWrite, 20'000);
  for (int i = 0; i < 20; ++i) Post(pair.a, Operation::kRead, 20'000);
  ASSERT_TRUE(network.RunUntil([&] { return pair.a.sent.size() == 20; }));
  EXPECT_THAT(pair.b.sent.size(), testing::AllOf(testing::Ge(18), testing::Le(30)));
}

TEST_F(Iwarp, AWriteThatIsStillUnderWayGetsTheTerminatesStatus) {
  pair.Connect();
  Post(pair.a, Operation::kWrite, 400'000, MemoryKey{0xbad00});
  network.RunFor(1s);
  EXPECT_THAT(Statuses(pair.a.sent), ElementsAre(IBV_WC_REM_ACCESS_ERR));
  EXPECT_THAT(pair.a.events, IsEmpty());
  EXPECT_THAT(pair.a.failure, HasSubstr("TERMINATE 1/1/0x00 (DDP: invalid STag)"));
}

TEST_F(Iwarp, DeregistrationInTheMiddleOfAReadFailsIt) {
  pair.Connect();
  Post(pair.a, Operation::kRead, 400'000);
  ASSERT_TRUE(network.RunUntil([&] { return a.host.counters[PortCounter::kRcvdPkts] > 2; }));
  b.host.keys.RemoveRegion(Host::kKey);
  network.RunFor(5s);
  EXPECT_EQ(a.host.counters[PortCounter::kRcvdRdmapInvalidStag], 1) << "it cut an FPDU";
  EXPECT_THAT(Statuses(pair.a.sent), ElementsAre(IBV_WC_REM_ACCESS_ERR));
}

TEST_F(Iwarp, APeerThatVanishesFailsTheOldestRequest) {
  pair.Connect();
  for (int i = 0; i < 2; ++i) Post(pair.a, Operation::kWrite, 400'000);
  network.RunFor(100us);
  pair.pipe.Break(ETIMEDOUT);
  network.RunFor(1s);
  EXPECT_THAT(Statuses(pair.a.sent), ElementsAre(IBV_WC_RETRY_EXC_ERR, IBV_WC_WR_FLUSH_ERR));
}

}  // namespace
}  // namespace verbsd::sim
