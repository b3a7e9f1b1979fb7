#include "tests/harness/sim/bulk.h"

// Tests of how much a sender on the bulk leg may have outstanding, and a receiver may hold.
namespace verbsd::sim {
namespace {

using enum PortCounter;

TEST_F(Bulk, AGrantLapsesWhenNoStatusRenewsIt) {
  host_b.window_capacity = 6;
  Open();
  EXPECT_EQ(a.qp->peer()->window.capacity(), 6);
  Post(Operation::kRead, 8);
  Run();
  EXPECT_EQ(a.qp->peer()->window.capacity(), host_a.window_capacity);
}

TEST_F(Bulk, ASilentHostAtTheEndOfALongPathIsSentOnePacket) {
  network.latency = 10ms;
  Open({.timeout = 16});
  for (int i = 0; i < 4; ++i) Post(Operation::kWrite, 1000 * kMtu);
  Run();
  network.log.clear();
  a.qp->peer()->is_silent = true;
  Post(Operation::kWrite, 1000 * kMtu);
  network.RunFor(1ms);
  EXPECT_EQ(SentBy(host_a).size(), 1);
}

TEST_F(Bulk, OneLossyHostLeavesThePoolToOthers) {
  host_b.bulk_pool.emplace(64);
  Host lossy(network, AddressOf(3));
  lossy.bulk_pool.emplace();
  std::vector<Endpoint*> senders(8);
  for (Endpoint*& sender : senders) {
    sender = &lossy.AddEndpoint();
    Connect(*sender, host_b.AddEndpoint());
    sender->PostRdma(Operation::kWrite, kLong);
  }
  Open();
  network.lose = [&](const Network::Record& sent) {
    return sent.payload_size == kMtu && sent.packet.psn == kNext &&
           (sent.source == lossy.address || sent.packet.beth.attempt == 0);
  };
  for (Endpoint* sender : senders) sender->PostRdma(Operation::kWrite, kLong);
  network.RunFor(1ms);
  EXPECT_EQ(host_b.bulk_pool->in_use(), 32);
  Post(Operation::kWrite, kLong);
  network.RunFor(1ms);
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS));
  EXPECT_EQ(host_a.counters[kBulkRetransmittedPkts], 1);
}

TEST_F(Bulk, ReadsQueuedBehindThoseOfManyQpsDoNotFail) {
  network.keeps_log = false;
  network.PortTo(host_a.address).bits_per_second = 1e9;
  std::vector<Endpoint*> readers(1000);
  for (Endpoint*& reader : readers) {
    reader = &host_a.AddEndpoint();
    Connect(*reader, host_b.AddEndpoint(), {.timeout = 12});
  }
  for (const uint32_t length : {8 * kMtu, 64 * kMtu}) {
    for (Endpoint* reader : readers) reader->PostRdma(Operation::kRead, length, IBV_SEND_SIGNALED);
    Run();
  }
  for (Endpoint* reader : readers) {
    ASSERT_THAT(Statuses(reader->sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS));
  }
}

TEST_F(Bulk, TheSenderStaysWithinItsGrant) {
  host_b.window_capacity = 40;
  Open();
  network.faults.drop = 1;
  Post(Operation::kWrite, 1000 * kMtu);
  network.RunFor(1ms);
  EXPECT_EQ(SentBy(host_a).size(), 40);
}

TEST_F(Bulk, PacketsHeldForASenderThatIsGoneAreFreed) {
  Open();
  KeepLosing(kNext);
  Post(Operation::kWrite, kLong);
  network.RunFor(1ms);
  a.MoveTo(IBV_QPS_RESET);
  EXPECT_EQ(host_b.bulk_pool->in_use(), 15);
  Run();
  EXPECT_EQ(host_b.bulk_pool->in_use(), 0);
}

}  // namespace
}  // namespace verbsd::sim
