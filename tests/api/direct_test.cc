#include <thread>

#include "tests/harness/api/fixture.h"

// A worker copies a WRITE between its own QPs directly, with access checks of its own.
// These tests start at a buffer's second page, which may be in shared pages.
namespace verbsd::api {
namespace {

class DirectWrite : public Verbs {
 protected:
  ibv_wc_status Write(const Buffer& from, const Buffer& to) const {
    const std::vector before = to.copy(kPage, 64);
    const ibv_wc_status status =
        Do(Rdma(IBV_WR_RDMA_WRITE, to.address(kPage), to.mr->rkey), {from.sge(kPage, 64)});
    EXPECT_EQ(to.copy(kPage, 64), status == IBV_WC_SUCCESS ? from.copy(kPage, 64) : before);
    return status;
  }

  Buffer NewBufferOfAnotherPd() {
    ibv_pd* own = std::exchange(pd, ibv_alloc_pd(context));
    const Buffer buffer = NewBuffer(local.bytes.size());
    pd = own;
    return buffer;
  }
};

TEST_F(DirectWrite, TheTargetMustAllowRemoteWrites) {
  Connect();
  EXPECT_EQ(Write(local, remote), IBV_WC_SUCCESS);
  EXPECT_EQ(Write(local, NewBuffer(local.bytes.size(), kEveryAccess & ~IBV_ACCESS_REMOTE_WRITE)),
            denied());
}

TEST_F(DirectWrite, EachKeyMustBeOfItsQpsPd) {
  const Buffer foreign = NewBufferOfAnotherPd();
  Connect();
  EXPECT_EQ(Write(local, foreign), denied());
  Connect();
  EXPECT_EQ(Write(foreign, remote), IBV_WC_LOC_PROT_ERR);
}

// Destroying a QP gives it a last turn, on the control thread, while its worker may be asleep.
TEST_F(DirectWrite, IsSentAfterAnotherQpHasHadItsLastTurn) {
  Connect({.timeout = 0});
  const Endpoint unanswered = a;
  if (!is_iwarp()) {
    ASSERT_EQ(MoveTo(b, IBV_QPS_RESET), 0);
  }
  ASSERT_EQ(Post(unanswered, {.opcode = IBV_WR_SEND}, {}), 0);
  Connect();
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  ASSERT_EQ(ibv_destroy_qp(unanswered.qp), 0);
  EXPECT_EQ(Write(local, remote), IBV_WC_SUCCESS);
}

// An iWARP QP has no access flags.
TEST_F(DirectWrite, OnRoceThePeersQpMustAllowRemoteWrites) {
  Connect();
  if (!is_iwarp()) {
    ibv_qp_attr attributes{.qp_access_flags = IBV_ACCESS_REMOTE_READ};
    ASSERT_EQ(ibv_modify_qp(b.qp, &attributes, IBV_QP_ACCESS_FLAGS), 0);
  }
  EXPECT_EQ(Write(local, remote), is_iwarp() ? IBV_WC_SUCCESS : IBV_WC_REM_INV_REQ_ERR);
}

}  // namespace
}  // namespace verbsd::api
