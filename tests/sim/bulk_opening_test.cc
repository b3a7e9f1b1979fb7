#include <set>

#include "tests/harness/sim/bulk.h"

// Tests of how the bulk leg is negotiated, and which packets it carries.
namespace verbsd::sim {
namespace {

using enum PortCounter;

TEST_F(BulkOpening, APacketThatIsAloneMakesNoOffer) {
  Connect(a, b);
  Post(Operation::kWrite, kMtu);
  Run();
  EXPECT_THAT(OpcodesFrom(host_a), ElementsAre(Opcode::kWriteOnly));
}

TEST_F(BulkOpening, DataDoesNotWaitForTheReplyToTheOffer) {
  Connect(a, b);
  Post(Operation::kWrite, 1000 * kMtu);
  Run();
  const auto sent = SentBy(host_a);
  const auto offer =
      std::ranges::find(sent, Opcode::kBulkOffer, [](auto& each) { return each.packet.opcode; });
  EXPECT_EQ(sent[0].packet.service, wire::Service::kRc);
  ASSERT_NE(offer, sent.end());
  EXPECT_EQ(offer->time, sent[0].time);
  EXPECT_TRUE(IsLegData(sent.back().packet));
  EXPECT_EQ(host_a.counters[kBulkLegs] + host_b.counters[kBulkLegs], 2);
  EXPECT_TRUE(Copied(0, size_t{1000} * kMtu));
}

TEST_F(BulkOpening, APeerThatDoesNotAnswerGetsAFewOffersAndStandardPackets) {
  host_b.bulk_pool.reset();
  Connect(a, b);
  for (int i = 0; i < 20; ++i) {
    Post(i % 2 == 0 ? Operation::kWrite : Operation::kRead, kLong);
    Run();
  }
  EXPECT_EQ(a.sent.size(), 20);
  EXPECT_EQ(host_a.counters[kBulkOffers], 6);
  for (const Network::Record& sent : network.log) {
    EXPECT_TRUE(sent.packet.service == wire::Service::kRc ||
                sent.packet.opcode == Opcode::kBulkOffer);
  }
}

TEST_F(BulkOpening, AnOfferMustShareAVersionAndNameThePeersQp) {
  Connect(a, b);
  const auto answered = [&](uint8_t lowest, uint8_t highest, QpNumber source) {
    host_a.SendMad(a.qp->flow(), wire::BulkOffer{.lowest_version = lowest,
                                                 .destination_qp = b.qp->number(),
                                                 .highest_version = highest,
                                                 .source_qp = source}
                                     .ToMad());
    Run();
    return !SentBy(host_b).empty();
  };
  EXPECT_FALSE(answered(1, 2, a.qp->number()));
  EXPECT_FALSE(answered(4, 5, a.qp->number()));
  EXPECT_FALSE(answered(3, 3, QpNumber{ToInteger(a.qp->number()) + 1}));
  EXPECT_EQ(host_b.counters[kDropBulkRefused], 3);
  ASSERT_TRUE(answered(2, 4, a.qp->number()));
  EXPECT_EQ(SentBy(host_b).back().packet.seth.version, 3);
}

// Returns the sizes of the leg's data packets with a payload, from the start of the BTH.
std::set<size_t> LegPacketSizes(const Network& network) {
  std::set<size_t> sizes;
  for (const Network::Record& sent : network.log) {
    const wire::Packet& packet = sent.packet;
    if (packet.on_bulk_leg() && !packet.is(wire::kBulkControl) && packet.is(wire::kHasPayload)) {
      sizes.insert(wire::PacketSize(packet, sent.payload_size));
    }
  }
  return sizes;
}

TEST_F(BulkOpening, OnALinkThatPrefersItShortWritesAndReadsHavePacketsOfOneSize) {
  host_a.equal_sizes = host_b.equal_sizes = true;
  Connect(a, b);
  for (const Operation operation : {Operation::kWrite, Operation::kWrite, Operation::kRead}) {
    Post(operation, 4 * kMtu - 50, a.sent.size() * 4 * kMtu);
    Run();
  }
  EXPECT_THAT(LegPacketSizes(network), ElementsAre(kMtu + 36));
  EXPECT_TRUE(Copied(4 * kMtu, 4 * kMtu - 50) && Copied(8 * kMtu, 4 * kMtu - 50));
}

TEST_F(Bulk, APacketThatIsAloneIsStandard) {
  Open();
  Post(Operation::kWrite, kLong);
  Run();
  Post(Operation::kWrite, 8);
  Run();
  EXPECT_EQ(SentBy(host_a).back().packet.service, wire::Service::kRc);
}

TEST(BulkOverIpv6, NoPacketExceedsTheMtu) {
  Network network(1);
  Host from(network, AddressOf(1, /*ipv6=*/true));
  Host to(network, AddressOf(2, /*ipv6=*/true));
  for (Host* host : {&from, &to}) host->bulk_pool.emplace();
  Endpoint& a = from.AddEndpoint();
  Endpoint& b = to.AddEndpoint();
  Connect(a, b);
  for (const uint32_t length : {500'000, 1024, 500'000, 1021, 500'000, 1020}) {
    b.PostReceive(0, {});
    a.PostRdma(Operation::kWriteWithImmediate, length);
  }
  network.RunFor(5ms);
  EXPECT_EQ(b.received.size(), 6);
  for (const Network::Record& sent : network.log) {
    EXPECT_LE(a.qp->flow().header_size() + wire::PacketSize(sent.packet, sent.payload_size),
              1024 + wire::kMaxOverhead);
  }
}

}  // namespace
}  // namespace verbsd::sim
