#include "protocol/roce/congestion/dcqcn.h"
#include "protocol/roce/requester.h"
#include "tests/harness/sim/script.h"

// Tests of RC's congestion control and tail loss probes, which work with any peer.
namespace verbsd::sim {
namespace {

using Congestion = ScriptedTest<IBV_QPT_RC>;
using roce::RoundTrip;

TEST(RoundTrip, FollowsRfc6298) {
  RoundTrip trip;
  trip.Add(80ms);
  EXPECT_EQ(trip.ProbeTimeout(0), 80ms + 4 * 40ms);
  trip.Add(160ms);
  EXPECT_EQ(trip.ProbeTimeout(0), 90ms + 4 * 50ms);
}

TEST_F(Congestion, MarksAreAnsweredBySpacedCnps) {
  SwitchPort& port = network.PortTo(kAddressB);
  port.ecn_kmin = port.ecn_kmax = 0;
  Connect(a, b);
  Post(Operation::kWrite, 1000 * kMtu);
  Run();
  std::vector<Time> cnps;
  for (const Network::Record& sent : network.log) {
    const bool cnp = sent.packet.service == wire::Service::kCnp;
    EXPECT_EQ(wire::EcnOf(sent.traffic_class), cnp ? wire::Ecn::kNotEct : wire::Ecn::kEct0);
    if (!cnp) continue;
    EXPECT_EQ(sent.packet.destination_qp, a.qp->number());
    EXPECT_EQ(sent.payload_size, 16);
    cnps.push_back(sent.time);
  }
  ASSERT_GT(cnps.size(), 1);
  EXPECT_GE(cnps[1] - cnps[0], roce::Dcqcn::kCnpInterval);
  EXPECT_GT(host_b.counters[PortCounter::kNpEcnMarkedRocePackets], cnps.size());
  EXPECT_EQ(host_b.counters[PortCounter::kNpCnpSent], cnps.size());
  EXPECT_EQ(host_a.counters[PortCounter::kRpCnpHandled], cnps.size());
  EXPECT_TRUE(Copied(0, size_t{1000} * kMtu));
}

TEST_F(Congestion, CnpsSlowAQpUntilItHasRecovered) {
  Connect(a, b);
  const auto time_a_write = [&] {
    const Time start = network.now();
    const size_t before = a.sent.size();
    Post(Operation::kWrite, 200 * kMtu);
    EXPECT_TRUE(network.RunUntil([&] { return a.sent.size() > before; }));
    return network.now() - start;
  };
  const Duration unpaced = time_a_write();
  for (int i = 0; i < 5; ++i) host_b.SendCnp(b.qp->flow(), a.qp->number());
  network.RunFor(20us);
  EXPECT_GT(time_a_write(), 20 * unpaced);
  network.RunFor(500ms);
  EXPECT_LT(time_a_write(), 2 * unpaced);
}

TEST_F(Congestion, WithEcnOffPacketsAreNotEctAndCnpsAreIgnored) {
  host_a.ecn = false;
  Connect(a, b);
  host_b.SendCnp(b.qp->flow(), a.qp->number());
  Post(Operation::kWrite, 8);
  Run();
  EXPECT_EQ(SentBy(host_a)[0].traffic_class, 0);
  EXPECT_EQ(host_a.counters[PortCounter::kRpCnpIgnored], 1);
}

TEST_F(Congestion, ACnpFromAnotherHostIsDropped) {
  Connect(a, b);
  Host stranger(network, AddressOf(3));
  stranger.SendCnp(stranger.FlowTo(host_a), a.qp->number());
  Run();
  EXPECT_EQ(host_a.counters[PortCounter::kDropWrongPeer], 1);
  EXPECT_EQ(host_a.counters[PortCounter::kRpCnpHandled], 0);
}

TEST_F(Congestion, ALossHalvesTheWindow) {
  network.latency = 1ms;
  Connect(a, b);
  Lose(host_a, kPsn);
  Post(Operation::kWrite, 2 * kMtu);
  Run();
  network.log.clear();
  network.faults.drop = 1;
  Post(Operation::kWrite, 1000 * kMtu);
  network.RunFor(200us);
  EXPECT_EQ(std::ranges::count(SentBy(host_a), kMtu, &Network::Record::payload_size),
            roce::CongestionWindow::kMaxStandard / 2);
}

TEST_F(Congestion, ALostTailDoesNotWaitForTheTimeout) {
  Connect(a, b, {.timeout = 20});
  for (const Operation operation : {Operation::kWrite, Operation::kRead}) {
    const uint32_t psn = a.qp->Query().sq_psn;
    network.lose = [psn, left = 5](const Network::Record& sent) mutable {
      return sent.payload_size > 0 && sent.packet.psn >= psn + 3 && left-- > 0;
    };
    Post(operation, 8 * kMtu);
    // The probe timeout is shorter after the first loss.
    network.RunFor(operation == Operation::kWrite ? RoundTrip::kMinTimeout + 1ms : 1ms);
  }
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
  EXPECT_EQ(host_a.counters[PortCounter::kRoceAdpRetrans], 2);
}

TEST_F(Congestion, AProbeThatWasNotNeededCostsTwoPackets) {
  network.latency = RoundTrip::kMinTimeout * 2 / 3;
  Connect(a, b);
  Post(Operation::kWrite, 100 * kMtu);
  Run();
  EXPECT_EQ(SentBy(host_a).size(), 102);
  for (int i = 0; i < 2; ++i) {
    Post(Operation::kWrite, 100 * kMtu);
    Run();
  }
  EXPECT_EQ(SentBy(host_a).size(), 302) << "the round trip has been learnt";
}

TEST_F(Congestion, ProbesDoNotUseUpTheRetries) {
  Connect(a, b, {.timeout = 16, .retry_count = 2});
  network.faults.drop = 1;
  Post(Operation::kWrite, 8);
  ASSERT_TRUE(network.RunUntil([&] { return !a.sent.empty(); }));
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_RETRY_EXC_ERR));
  EXPECT_GT(host_a.counters[PortCounter::kRoceAdpRetrans], 2);
  EXPECT_GE(network.now().time_since_epoch(), 3 * IbTimeout(16));
}

}  // namespace
}  // namespace verbsd::sim
