#include <set>

#include "tests/harness/api/fixture.h"

// To the daemon, a second context is a second client.
namespace verbsd::api {
namespace {

class Isolation : public Verbs {
 protected:
  struct Client : Verbs {
    Client() { SetUp(); }
    ~Client() override { TearDown(); }
    void TestBody() override {}

    using Verbs::a, Verbs::b, Verbs::pd, Verbs::local, Verbs::remote, Verbs::Connect, Verbs::Do;
  };

  Client other;
};

TEST_F(Isolation, AnothersKeysOpenNothing) {
  const Buffer& theirs = other.remote;
  const std::vector before = theirs.copy(0, 64), mine = local.copy(0, 64);
  for (const ibv_wr_opcode opcode : {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
    Connect();
    EXPECT_NE(Do(Rdma(opcode, theirs.address(), theirs.mr->rkey), {local.sge(0, 64)}),
              IBV_WC_SUCCESS);
    Connect();
    EXPECT_EQ(Do(Rdma(opcode, remote.address(), remote.mr->rkey), {theirs.sge(0, 64)}),
              IBV_WC_LOC_PROT_ERR);
  }
  EXPECT_EQ(theirs.copy(0, 64), before);
  EXPECT_EQ(local.copy(0, 64), mine);
}

TEST_F(Isolation, AnothersWindowCannotBeInvalidated) {
  other.Connect();
  ibv_mw* window = ibv_alloc_mw(other.pd, IBV_MW_TYPE_2);
  const uint32_t key = ibv_inc_rkey(window->rkey);
  ibv_send_wr bind{.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED};
  bind.bind_mw = {
      window, key, {other.remote.mr, other.remote.address(), 8, IBV_ACCESS_REMOTE_WRITE}};
  ASSERT_EQ(Post(other.b, bind, {}), 0);
  ASSERT_EQ(NextCompletion(other.b.cq).status, IBV_WC_SUCCESS);

  Connect();
  ibv_send_wr invalidate{.opcode = IBV_WR_LOCAL_INV};
  invalidate.invalidate_rkey = key;
  EXPECT_NE(Do(invalidate, {}), IBV_WC_SUCCESS);
  EXPECT_EQ(other.Do(Rdma(IBV_WR_RDMA_WRITE, other.remote.address(), key), {other.local.sge(0, 8)}),
            IBV_WC_SUCCESS);
}

TEST_F(Isolation, KeysAndQpNumbersFollowNoPattern) {
  std::set<uint32_t> key_steps, number_steps;
  uint32_t key = 0, number = 0;
  for (int i = 0; i < 32; ++i) {
    const uint32_t next_key = NewBuffer(8).mr->rkey, next_number = NewEndpoint({}).qp->qp_num;
    key_steps.insert((next_key - std::exchange(key, next_key)) >> 16);
    number_steps.insert((next_number - std::exchange(number, next_number)) >> 8);
  }
  EXPECT_GT(key_steps.size(), 24);
  EXPECT_GT(number_steps.size(), 24);
}

// The third QP has the peer's address, and knows the target's QP number, its PSN and a key.
TEST_F(Isolation, AThirdQpOnThisHostCannotPoseAsThePeer) {
  other.Connect();
  const std::vector before = other.remote.copy(0, 8);
  const ibv_send_wr write = Rdma(IBV_WR_RDMA_WRITE, other.remote.address(), other.remote.mr->rkey);
  a = NewEndpoint({});
  MoveToRts(a, other.b.qp->qp_num, {});
  EXPECT_EQ(Do(write, {local.sge(0, 8)}), IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(other.remote.copy(0, 8), before);
  EXPECT_EQ(other.Do(write, {other.local.sge(0, 8)}), IBV_WC_SUCCESS);
  EXPECT_EQ(other.remote.copy(0, 8), other.local.copy(0, 8));
}

// Only within one context are both QPs sure to be on one worker, where a WRITE needs no packet.
TEST_F(Isolation, AThirdQpCannotWriteDirectlyEither) {
  Connect();
  const std::vector before = remote.copy(kPage, 8);
  a = NewEndpoint({});
  MoveToRts(a, b.qp->qp_num, {});
  EXPECT_EQ(
      Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(kPage), remote.mr->rkey), {local.sge(kPage, 8)}),
      IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(remote.copy(kPage, 8), before);
}

}  // namespace
}  // namespace verbsd::api
