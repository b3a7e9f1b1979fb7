#include <future>

#include "tests/harness/api/fixture.h"

// Completions that arrive in one burst, and threads that poll the same CQ.
namespace verbsd::api {
namespace {

using Completions = Verbs;

// One post puts both SENDs in one burst, and the daemon decides on an event once for each burst.
TEST_F(Completions, ASolicitedOneGivesItsEventThoughAPlainOneFollowsAtOnce) {
  ibv_comp_channel* channel = ibv_create_comp_channel(context);
  Connect({}, {.cq = ibv_create_cq(context, 16, nullptr, channel, 0)});
  for (int i = 0; i < 2; ++i) ASSERT_EQ(PostReceive(b, {}), 0);
  ASSERT_EQ(ibv_req_notify_cq(b.cq, 1), 0);
  ibv_send_wr plain{.opcode = IBV_WR_SEND};
  ASSERT_EQ(Post(a, {.next = &plain, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SOLICITED}, {}),
            0);
  EXPECT_TRUE(IsReadable(channel->fd, 20'000));
}

// ibv_start_poll holds the CQ's lock for as long as needed. Two plain polls overlap only by chance.
TEST_F(Completions, APollWaitsForTheThreadThatIsPolling) {
  ibv_cq_init_attr_ex shape{.cqe = 16};
  ibv_cq_ex* cq = ibv_create_cq_ex(context, &shape);
  Connect({}, {.cq = ibv_cq_ex_to_cq(cq)});
  for (uint64_t id = 0; id < 3; ++id) {
    ASSERT_EQ(PostReceive(b, {}, id), 0);
    ASSERT_EQ(Do({.opcode = IBV_WR_SEND}, {}), IBV_WC_SUCCESS);
  }
  ibv_poll_cq_attr none{};
  ASSERT_EQ(ibv_start_poll(cq, &none), 0);
  std::future<ibv_wc> other = std::async(std::launch::async, NextCompletion, b.cq);
  other.wait_for(std::chrono::milliseconds(100));  // An unlocked poll would end by now.
  EXPECT_EQ(ibv_next_poll(cq), 0);
  EXPECT_EQ(cq->wr_id, 1);
  ibv_end_poll(cq);
  EXPECT_EQ(other.get().wr_id, 2);
}

}  // namespace
}  // namespace verbsd::api
