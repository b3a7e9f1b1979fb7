#include "protocol/roce/peer/peer.h"

#include <deque>

#include "tests/harness/sim/script.h"

// Tests of what the QPs to one host share: its window, and the proof that it takes GSO.
namespace verbsd::sim {
namespace {

using roce::GsoProof;
using roce::SharedWindow;

// Each host of the fixture stands for one open device.
class WindowSharing : public ScriptedTest<IBV_QPT_RC> {
 protected:
  static constexpr uint32_t kCapacity = 384;

  // Sends as much as the window allows, on top of `held` packets. Returns the new total.
  static uint32_t Fill(SharedWindow::Share& share, uint32_t held = 0) {
    held += share.Request(kCapacity);
    share.Hold(held);
    share.Request(kCapacity);
    return held;
  }

  SharedWindow window{kCapacity, 16};
  std::deque<SharedWindow::Share> shares;
};

TEST_F(WindowSharing, AnyOneWorkerCanFillItAndTheOthersAddOnlyTheirOverdrafts) {
  EXPECT_EQ(Fill(shares.emplace_back(window, 0, *a.qp)), kCapacity);
  for (size_t worker = 1; worker < 16; ++worker) {
    EXPECT_EQ(Fill(shares.emplace_back(window, worker, *a.qp)), SharedWindow::kOverdraft);
  }
}

// An XRC target takes the domain of each SRQ that it serves.
TEST_F(WindowSharing, AQpThatHasChangedItsDomainLeavesTheOtherDevicesAlone) {
  const verbs::Domain own = a.qp->domain();
  auto moved = std::make_unique<SharedWindow::Share>(window, 0, *a.qp);
  SharedWindow::Share& other = shares.emplace_back(window, 0, *b.qp);
  a.qp->UseDomain(b.qp->domain());
  moved.reset();
  a.qp->UseDomain(own);
  EXPECT_EQ(Fill(other), kCapacity);
}

TEST(PeerTable, AUsersFaultyQpsHaveTheirOwnRecord) {
  roce::PeerTable peers(1);
  const wire::IpAddress host = wire::IpAddress::FromV4({192, 0, 2, 1});
  const auto faulty = peers.At(host, 64, 1000);
  EXPECT_EQ(faulty, peers.At(host, 64, 1000));
  EXPECT_NE(faulty, peers.At(host, 64));
  EXPECT_NE(faulty, peers.At(host, 64, 0));
}

TEST_F(WindowSharing, BusyWorkersComeToShareItEqually) {
  std::array<uint32_t, 3> held{};
  for (size_t worker = 0; worker < held.size(); ++worker)
    shares.emplace_back(window, worker, *a.qp);
  for (int round = 0; round < 20; ++round) {
    for (size_t worker = 0; worker < held.size(); ++worker) {
      held[worker] -= std::min(held[worker], SharedWindow::kTurn);
      shares[worker].Hold(held[worker]);
      held[worker] = Fill(shares[worker], held[worker]);
    }
  }
  EXPECT_THAT(held, testing::Each(testing::Ge(kCapacity / 3 - SharedWindow::kTurn)));
}

TEST_F(WindowSharing, ADeviceWaitsForOneTurnOfAnotherHoweverManyQpsThatHas) {
  SharedWindow::Share& busy = shares.emplace_back(window, 0, *a.qp);
  Fill(busy);
  for (int i = 0; i < 64; ++i) EXPECT_EQ(shares.emplace_back(window, 0, *a.qp).Request(1), 0);
  SharedWindow::Share& bystander = shares.emplace_back(window, 0, *b.qp);
  EXPECT_EQ(bystander.Request(1), 0);
  busy.Hold(kCapacity - 2 * SharedWindow::kTurn);
  EXPECT_GT(bystander.Request(1), 0);
}

TEST_F(WindowSharing, ASilentHostIsNotSentAWindowForEachQp) {
  constexpr uint32_t kQps = 64;
  network.faults.drop = 1;
  for (uint32_t i = 0; i < kQps; ++i) {
    Endpoint& sender = host_a.AddEndpoint();
    Connect(sender, host_b.AddEndpoint(), {.timeout = 0});
    sender.PostRdma(Operation::kWrite, 1000 * kMtu);
  }
  network.RunFor(200ms);
  EXPECT_LE(SentBy(host_a).size(), host_a.window_capacity + 10 * kQps);
}

wire::Mad AnswerTo(const wire::Mad& dreq) { return wire::Mad::Of(dreq.transaction, wire::Drep{}); }

TEST(GsoProof, OnlyThePeersOwnAnswerToTheSecondSegmentIsProof) {
  roce::PeerTable peers(1);
  const GsoProof& proof = peers.At(kAddressA, 1)->gso;
  const GsoProof& other = peers.At(kAddressB, 1)->gso;
  const auto [first, second] = GsoProof::ProbeFor(kAddressA);
  EXPECT_TRUE(peers.ConsumeProbeReply(kAddressA, AnswerTo(first)));
  EXPECT_FALSE(peers.ConsumeProbeReply(kAddressB, AnswerTo(second)));
  EXPECT_FALSE(peers.ConsumeProbeReply(kAddressA, second));
  EXPECT_FALSE(proof.holds());

  EXPECT_TRUE(peers.ConsumeProbeReply(kAddressA, AnswerTo(second)));
  EXPECT_TRUE(proof.holds());
  EXPECT_FALSE(other.holds());
}

using GsoUse = Connected<ScriptedTest<IBV_QPT_RC>>;

TEST_F(GsoUse, EndsWhenAllThePeersReadsGoUnansweredTwice) {
  GsoProof& proof = b.qp->peer()->gso;
  proof.OnReply(kAddressA, AnswerTo(GsoProof::ProbeFor(kAddressA)[1]));
  const auto ask = [&] {
    for (uint32_t psn = kPsn; psn < kPsn + 3; ++psn) {
      wire::Packet read = a.qp->NewPacket(Opcode::kReadRequest, wire::Psn(psn));
      read.reth = {Memory::kBase, Host::kKey, 8};
      Inject(a, read);
    }
  };
  ask();
  ask();
  EXPECT_TRUE(proof.holds());
  ask();
  EXPECT_FALSE(proof.holds());
}

TEST(GsoProof, APeerThatNeverAnswersIsSoonProbedOnlyOnceAMinute) {
  GsoProof proof;
  const auto probes_between = [&](Time from, Time to) {
    int count = 0;
    for (Time now = from; now < to; now += 1ms) count += proof.ShouldProbe(now);
    return count;
  };
  EXPECT_EQ(probes_between(Time(0s), Time(60s)), 8);
  EXPECT_EQ(probes_between(Time(60s), Time(660s)), 9);
}

TEST(PeerTable, KeepsTheRecordsThatAreInUseAndFewOthers) {
  roce::PeerTable peers(1);
  const std::shared_ptr<roce::Peer> used = peers.At(kAddressA, 1);
  for (uint32_t i = 0; i < 10000; ++i) {
    peers.At(
        wire::IpAddress::FromV4({10, 0, static_cast<uint8_t>(i >> 8), static_cast<uint8_t>(i)}), 1);
  }
  EXPECT_EQ(peers.At(kAddressA, 1), used);
  EXPECT_LE(peers.size(), 256);
}

}  // namespace
}  // namespace verbsd::sim
