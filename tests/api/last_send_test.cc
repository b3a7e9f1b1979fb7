#include <sys/mman.h>

#include "tests/harness/api/fixture.h"

// Each test posts a SEND and at once destroys something that it needs. An idle daemon has sent the
// message by then, as hardware would have, so a busy daemon must send it too.
namespace verbsd::api {
namespace {

constexpr size_t kMessageSize = 3000;

class LastSend : public Verbs {
 protected:
  // Connects more QPs than the worker serves in one pass of its loop.
  void ConnectBusyQps() {
    while (busy_.size() < 24) {
      Connect();
      busy_.push_back(a);
    }
  }

  void Check(const std::function<void(const Buffer& source)>& take_away) {
    ConnectBusyQps();
    for (int round = 0; round < 5; ++round) {
      Connect();
      const Buffer source = NewBuffer(kMessageSize), target = NewBuffer(kMessageSize);
      const std::vector<uint8_t> message = source.copy(0, kMessageSize);
      ASSERT_EQ(PostReceive(b, {target.sge(0, kMessageSize)}), 0);
      for (const Endpoint& end : busy_) {
        const ibv_send_wr bulk = Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey);
        for (int i = 0; i < 2; ++i)
          ASSERT_EQ(Post(end, bulk, {local.sge(0, local.bytes.size())}), 0);
      }
      ASSERT_EQ(Post(a, {.opcode = IBV_WR_SEND}, {source.sge(0, kMessageSize)}), 0);
      take_away(source);
      ASSERT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS) << "round " << round;
      EXPECT_EQ(target.copy(0, kMessageSize), message);
    }
  }

 private:
  std::vector<Endpoint> busy_;
};

TEST_F(LastSend, ArrivesBeforeItsQpIsDestroyed) {
  Check([&](const Buffer&) { ASSERT_EQ(ibv_destroy_qp(a.qp), 0); });
}

TEST_F(LastSend, ArrivesBeforeItsConnectionEnds) {
  Check([&](const Buffer&) {
    ASSERT_EQ(is_iwarp() ? rdma_disconnect(id_of_a) : MoveTo(a, IBV_QPS_ERR), 0);
  });
}

TEST_F(LastSend, ArrivesBeforeItsRegionIsDeregistered) {
  Check([&](const Buffer& source) { ASSERT_EQ(ibv_dereg_mr(source.mr), 0); });
}

TEST_F(LastSend, ArrivesBeforeItsPagesAreUnmapped) {
  Check([&](const Buffer& source) { ASSERT_EQ(munmap(source.bytes.data() - 64, kPage), 0); });
}

}  // namespace
}  // namespace verbsd::api
