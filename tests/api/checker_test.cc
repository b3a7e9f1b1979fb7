#include <sys/mman.h>
#include <sys/resource.h>

#include <thread>

#include "tests/harness/api/fixture.h"

// Each case is a program that misuses the verbs, and the nearest one that does not.
// tests/e2e/test_checker.py runs them under the checker, and says what it is to find.
namespace verbsd::api {
namespace {

class Checked : public Verbs, public testing::WithParamInterface<bool> {
 protected:
  static bool misuses() { return GetParam(); }

  ibv_send_wr Write(unsigned flags = IBV_SEND_SIGNALED) const {
    ibv_send_wr wr = Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey);
    wr.send_flags = flags;
    return wr;
  }
  // Has `release` take a WRITE's buffer away, either before or after its completion is polled.
  void ReleaseAroundCompletion(const ibv_sge& sge, const std::function<void()>& release) {
    Connect();
    ASSERT_EQ(Post(a, Write(), {sge}), 0);
    if (misuses()) release();
    NextCompletion(a.cq);
    if (!misuses()) release();
  }
  Buffer Register(void* memory, size_t size) const {
    return {{static_cast<uint8_t*>(memory), size},
            ibv_reg_mr(pd, memory, size, int{IBV_ACCESS_LOCAL_WRITE})};
  }
  // Uses an SGE that `spoil` has changed, if this is the program that misuses the verbs.
  void ReceiveWith(const std::function<void(ibv_sge&)>& spoil) {
    Connect();
    ibv_sge sge = remote.sge(0, 64);
    if (misuses()) spoil(sge);
    EXPECT_EQ(PostReceive(b, {sge}), 0);
  }
};

TEST_P(Checked, ChangedBuffer) {
  ReleaseAroundCompletion(local.sge(0, 100'001), [&] { ++local.bytes[100'000]; });
}

TEST_P(Checked, ChangedBufferOfAnUnsignalledRequest) {
  Connect();
  Post(a, Write(misuses() ? 0 : IBV_SEND_INLINE), {local.sge(0, 8), local.sge(8, 8)});
  ++local.bytes[9];
  Post(a, Write(), {});
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
}

TEST_P(Checked, ChangedBufferBeforeThePeersAnswer) {
  ibv_cq* receives = ibv_create_cq(context, 8, nullptr, nullptr, 0);
  Connect({.cq = receives}, {});
  PostReceive(a, {local.sge(64, 8)});
  PostReceive(b, {remote.sge(0, 8)});
  Post(a, {.opcode = IBV_WR_SEND}, {local.sge(0, 8)});
  NextCompletion(b.cq);
  if (misuses()) ++local.bytes[0];
  Post(b, {.opcode = IBV_WR_SEND}, {});
  EXPECT_EQ(NextCompletion(receives).opcode, IBV_WC_RECV);
  ++local.bytes[0];
  Post(a, Write(), {});
  EXPECT_EQ(NextCompletion(receives).status, IBV_WC_SUCCESS);
}

TEST_P(Checked, FreedBuffer) {
  void* block = std::calloc(1, 256);
  ReleaseAroundCompletion(Register(block, 256).sge(100, 8), [&] { std::free(block); });
}

TEST_P(Checked, UnmappedBuffer) {
  void* page = Map(kPage).data();
  ReleaseAroundCompletion(Register(page, kPage).sge(0, 8), [&] { munmap(page, kPage); });
}

TEST_P(Checked, DeregisteredBuffer) {
  ReleaseAroundCompletion(local.sge(0, 8), [&] { EXPECT_EQ(ibv_dereg_mr(local.mr), 0); });
}

TEST_P(Checked, DeregisteredReceive) {
  Connect();
  PostReceive(b, {remote.sge(0, 8)});
  if (!misuses()) MoveTo(b, IBV_QPS_ERR);
  EXPECT_EQ(ibv_dereg_mr(remote.mr), 0);
}

TEST_P(Checked, FreedSharedReceive) {
  ibv_srq_init_attr shape{.attr = {4, 1}};
  Connect({}, {.srq = ibv_create_srq(pd, &shape)});
  void* block = std::malloc(64);
  PostReceive(b, {Register(block, 64).sge(0, 64)});
  if (!misuses()) {
    Post(a, {.opcode = IBV_WR_SEND}, {});
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  }
  std::free(block);
}

TEST_P(Checked, NothingIsSignalled) {
  Connect({.depth = 16});
  for (int i = 1; i <= 200; ++i) {
    const bool signals = !misuses() && i % 16 == 0;
    ASSERT_TRUE(
        Eventually([&] { return Post(a, Write(signals ? IBV_SEND_SIGNALED : 0), {}) == 0; }));
    if (signals) NextCompletion(a.cq);
  }
}

TEST_P(Checked, LockedMemory) {
  const rlimit limit{1 << 20, 1 << 20};
  ASSERT_EQ(setrlimit(RLIMIT_MEMLOCK, &limit), 0);
  NewBuffer(2 << 20, IBV_ACCESS_ON_DEMAND);
  const Buffer first = NewBuffer(300 << 10);
  if (!misuses()) ibv_dereg_mr(first.mr);
  EXPECT_NE(NewBuffer(300 << 10).mr, nullptr);
}

TEST_P(Checked, SmallCq) {
  Connect({.cq = ibv_create_cq(context, 5, nullptr, nullptr, 0)}, {});
  EXPECT_EQ(a.cq->cqe, 5);
  for (int i = 0; i < 4; ++i) PostReceive(a, {});
  for (int i = 0; i < 10; ++i) Post(a, Write(0), {});
  Post(a, Write(), {});
  if (!misuses()) NextCompletion(a.cq);
  Post(a, Write(), {});
}

TEST_P(Checked, SmallCqOfAnSrq) {
  ibv_srq_init_attr shape{.attr = {16, 1}};
  Connect({}, {.cq = ibv_create_cq(context, 5, nullptr, nullptr, 0),
               .srq = ibv_create_srq(pd, &shape)});
  for (int i = 0; i < (misuses() ? 6 : 5); ++i) EXPECT_EQ(PostReceive(b, {}), 0);
}

// It is correct for another thread to acknowledge while the destroy waits.
TEST_P(Checked, CompletionEvent) {
  ibv_comp_channel* channel = ibv_create_comp_channel(context);
  ibv_cq* cq = ibv_create_cq(context, 8, nullptr, channel, 0);
  Connect({.cq = cq}, {});
  ibv_req_notify_cq(cq, 0);
  Post(a, Write(), {});
  void* unused = nullptr;
  ASSERT_EQ(ibv_get_cq_event(channel, &cq, &unused), 0);
  ibv_destroy_qp(a.qp);
  const std::jthread other([&] {
    if (!misuses()) ibv_ack_cq_events(cq, 1);
  });
  EXPECT_EQ(ibv_destroy_cq(cq), 0);
}

TEST_P(Checked, AsynchronousEvent) {
  ibv_srq_init_attr shape{.attr = {4, 1}};
  const Endpoint end = NewEndpoint({.srq = ibv_create_srq(pd, &shape)});
  MoveTo(end, IBV_QPS_ERR);
  ibv_async_event event{};
  ASSERT_EQ(ibv_get_async_event(context, &event), 0);
  if (!misuses()) ibv_ack_async_event(&event);
  EXPECT_EQ(ibv_destroy_qp(end.qp), 0);
}

TEST_P(Checked, CmEvent) {
  rdma_event_channel* channel = rdma_create_event_channel();
  rdma_cm_id* id = nullptr;
  rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP);
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&loopback), 1000);
  rdma_cm_event* event = nullptr;
  ASSERT_EQ(rdma_get_cm_event(channel, &event), 0);
  if (!misuses()) rdma_ack_cm_event(event);
  EXPECT_EQ(rdma_destroy_id(id), 0);
}

// A program may use all that it was granted, whatever it asked for.
TEST_P(Checked, InlineData) {
  Connect();
  ibv_qp_attr granted{};
  ibv_qp_init_attr initial{};
  ibv_query_qp(a.qp, &granted, IBV_QP_CAP, &initial);
  EXPECT_EQ(Post(a, Write(IBV_SEND_INLINE),
                 {local.sge(0, misuses() ? 129 : granted.cap.max_inline_data)}),
            0);
}

TEST_P(Checked, GatherList) {
  Connect();
  EXPECT_EQ(Post(a, Write(), std::vector(misuses() ? 5 : 4, local.sge(0, 8))),
            misuses() ? EINVAL : 0);
}

TEST_P(Checked, ScatterList) {
  Connect();
  EXPECT_EQ(PostReceive(b, std::vector(misuses() ? 5 : 4, local.sge(0, 8))),
            misuses() ? EINVAL : 0);
}

TEST_P(Checked, StaleKey) {
  ReceiveWith([&](ibv_sge&) { ibv_dereg_mr(remote.mr); });
}

TEST_P(Checked, UnknownKey) {
  ReceiveWith([](ibv_sge& sge) { sge.lkey = 0; });
}

TEST_P(Checked, KeyOfAnotherRange) {
  ReceiveWith([&](ibv_sge& sge) { sge = remote.sge(remote.bytes.size() - 8, 9); });
}

TEST_P(Checked, KeyOfAnotherPd) {
  ReceiveWith([&](ibv_sge& sge) {
    pd = ibv_alloc_pd(context);
    sge = NewBuffer(64).sge(0, 64);
  });
}

TEST_P(Checked, KeyWithoutWriteAccess) {
  ReceiveWith([&](ibv_sge& sge) { sge = NewBuffer(64, 0).sge(0, 64); });
}

TEST_P(Checked, RkeyAsLkey) {
  ReceiveWith([&](ibv_sge& sge) { sge.lkey = remote.mr->rkey; });
}

TEST_P(Checked, LkeyAsRkey) {
  Connect();
  const ibv_send_wr write =
      Rdma(IBV_WR_RDMA_WRITE, remote.address(), misuses() ? remote.mr->lkey : remote.mr->rkey);
  EXPECT_EQ(Do(write, {local.sge(0, 8)}) == IBV_WC_SUCCESS, !misuses());
}

TEST_P(Checked, MissingAttributes) {
  ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT, .port_num = 1};
  const int mask =
      IBV_QP_STATE | IBV_QP_PORT | (misuses() ? 0 : IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS);
  EXPECT_EQ(ibv_modify_qp(NewEndpoint({}).qp, &attributes, mask), misuses() ? EINVAL : 0);
}

INSTANTIATE_TEST_SUITE_P(Checker, Checked, testing::Bool(),
                         [](const auto& each) { return each.param ? "misuse" : "correct"; });

// These are correct programs, which the checker must neither report nor break.
using CheckerSpares = Verbs;

TEST_F(CheckerSpares, PostingUntilTheQueueIsFull) {
  Connect({.depth = 5});
  const ibv_send_wr write{.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED};
  for (int i = 0; i < 5; ++i) EXPECT_EQ(Post(a, write, {}), 0);
  EXPECT_EQ(Post(a, write, {}), ENOMEM);
  NextCompletion(a.cq);
  EXPECT_EQ(Post(a, write, {}), 0);
}

TEST_F(CheckerSpares, AnAnswerThatLandsInTheBufferOfTheQuestion) {
  Connect();
  PostReceive(a, {local.sge(0, 8)});
  PostReceive(b, {remote.sge(0, 8)});
  Post(a, {.opcode = IBV_WR_SEND}, {local.sge(0, 8)});
  NextCompletion(b.cq);
  Post(b, {.opcode = IBV_WR_SEND}, {remote.sge(8, 8)});
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(local.copy(0, 8), remote.copy(8, 8));
}

TEST_F(CheckerSpares, TheOtherVerbsThatTakeAnLkey) {
  Connect();
  ibv_mw* window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
  ibv_mw_bind bind{.send_flags = IBV_SEND_SIGNALED,
                   .bind_info = {remote.mr, remote.address(), 8, IBV_ACCESS_REMOTE_WRITE}};
  ASSERT_EQ(ibv_bind_mw(a.qp, window, &bind), 0);
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
  ibv_sge range = NewBuffer(kPage, IBV_ACCESS_ON_DEMAND).sge(0, 8);
  EXPECT_EQ(ibv_advise_mr(pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, &range, 1), 0);
  ASSERT_EQ(
      ibv_rereg_mr(local.mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, remote.bytes.data(), 64, 0),
      0);
  EXPECT_EQ(Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), window->rkey),
               {{remote.address(8), 8, local.mr->lkey}}),
            IBV_WC_SUCCESS);
}

TEST_F(CheckerSpares, ReceivedDataInMemoryThatWasNeverInitialised) {
  const std::jthread other([](const std::stop_token& stop) {
    while (!stop.stop_requested()) usleep(1000);
  });
  constexpr size_t kSize = 3 * kPage;
  const auto block = std::make_unique_for_overwrite<uint8_t[]>(kSize);
  const Buffer sink{{block.get(), kSize},
                    ibv_reg_mr(pd, block.get(), kSize, int{IBV_ACCESS_LOCAL_WRITE})};
  Connect();
  PostReceive(b, {sink.sge(0, kSize)});
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {local.sge(0, kSize)}), IBV_WC_SUCCESS);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(sink.copy(0, kSize), local.copy(0, kSize));
  EXPECT_EQ(ibv_dereg_mr(sink.mr), 0);
}

TEST_F(CheckerSpares, AChildThatFreesItsCopyOfABuffer) {
  Connect();
  PostReceive(b, {remote.sge(0, 8)});
  EXPECT_EQ(StatusOfChild([&] {
              return munmap(remote.bytes.data() - 64, kPage) | ibv_close_device(context);
            }),
            0);
}

}  // namespace
}  // namespace verbsd::api
