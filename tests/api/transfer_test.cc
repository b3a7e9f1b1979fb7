#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "tests/harness/api/fixture.h"

// SEND, WRITE, READ and atomics, and the completions that report their errors.
namespace verbsd::api {
namespace {

using Transfer = Verbs;

TEST_F(Transfer, EachOperationMovesExactlyItsBytes) {
  Connect();
  for (const size_t size :
       {0UL, 1UL, 1023UL, 1024UL, 1025UL, kPage, 33 * kPage + 5, 64 * kPage - 6}) {
    for (const ibv_wr_opcode opcode : {IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ}) {
      const bool reads = opcode == IBV_WR_RDMA_READ;
      const Buffer& from = reads ? remote : local;
      const Buffer& to = reads ? local : remote;
      std::ranges::fill(to.bytes, 0);
      std::ranges::copy(Map(size + 1).first(size), &from.bytes[3]);
      std::vector<uint8_t> expected(to.bytes.size());
      std::ranges::copy(from.copy(3, size), &expected[3]);

      const std::vector halves{remote.sge(3, size / 2), remote.sge(3 + size / 2, size - size / 2)};
      if (opcode == IBV_WR_SEND) PostReceive(b, halves);
      ASSERT_EQ(
          Do(Rdma(opcode, remote.address(3), remote.mr->rkey),
             {local.sge(3, size / 3), local.sge(0, 0), local.sge(3 + size / 3, size - size / 3)}),
          IBV_WC_SUCCESS);
      ASSERT_TRUE(std::ranges::equal(to.bytes, expected))
          << "opcode " << opcode << ", size " << size;
    }
  }
}

// Each source is filled just before its post. A WR with two SGEs cannot take the shortcut (a direct
// copy) as the others may. All of them write one word, so any reordering would show.
TEST_F(Transfer, AStreamOfShortWritesKeepsItsOrderAndSendsFreshData) {
  Connect();
  const std::span words(reinterpret_cast<uint64_t*>(&local.bytes[2 * kPage]), 32);
  for (uint64_t round = 0; round < 300; ++round) {
    for (size_t i = 0; i < words.size(); ++i) {
      words[i] = round * words.size() + i;
      const size_t at = 2 * kPage + 8 * i;
      const std::vector whole{local.sge(at, 8)}, split{local.sge(at, 4), local.sge(at + 4, 4)};
      for (const size_t to : {at, kPage}) {
        ASSERT_EQ(Post(a, Rdma(IBV_WR_RDMA_WRITE, remote.address(to), remote.mr->rkey),
                       i == round % 64 ? split : whole),
                  0);
      }
      if (i % 16 == 15) {
        ASSERT_EQ(Do(Rdma(IBV_WR_RDMA_WRITE, 0, 0), {}), IBV_WC_SUCCESS);
      }
    }
    ASSERT_EQ(remote.copy(2 * kPage, 256), local.copy(2 * kPage, 256));
    ASSERT_EQ(remote.copy(kPage, 8), local.copy(2 * kPage + 248, 8));
  }
}

// With shared pages, each of these WRITEs uses up its QP's scheduling turn without a packet.
TEST_F(Transfer, AStreamOfLongWritesDoesNotStarveThePeersRead) {
  constexpr size_t kLong = 512 << 10;
  const Buffer from = NewBuffer(kLong + 2 * kPage), to = NewBuffer(kLong + 2 * kPage);
  Connect({.depth = 256});
  ibv_send_wr write = Rdma(IBV_WR_RDMA_WRITE, to.address(kPage), to.mr->rkey);
  ibv_send_wr read = Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey);
  write.send_flags = read.send_flags = IBV_SEND_SIGNALED;
  for (int i = 0; i < 256; ++i) ASSERT_EQ(Post(a, write, {from.sge(kPage, kLong)}), 0);
  ASSERT_EQ(Post(b, read, {local.sge(0, 8)}), 0);
  ibv_wc answer{};
  while (ibv_poll_cq(b.cq, 1, &answer) == 0) {
    ASSERT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
    ASSERT_EQ(Post(a, write, {from.sge(kPage, kLong)}), 0);
  }
  EXPECT_EQ(answer.status, IBV_WC_SUCCESS);
}

TEST_F(Transfer, WriteWithImmediateReportsValueAndLength) {
  Connect();
  for (const uint32_t size : {0, 3000}) {
    PostReceive(b, {});
    ibv_send_wr wr =
        Rdma(IBV_WR_RDMA_WRITE_WITH_IMM, remote.address(), size == 0 ? 0 : remote.mr->rkey);
    wr.imm_data = 0x11223344;
    ASSERT_EQ(Do(wr, {local.sge(0, size)}), IBV_WC_SUCCESS);
    const ibv_wc received = NextCompletion(b.cq);
    EXPECT_EQ(received.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
    EXPECT_EQ(received.wc_flags, IBV_WC_WITH_IMM);
    EXPECT_EQ(received.imm_data, 0x11223344);
    EXPECT_EQ(received.byte_len, size);
  }
}

TEST_F(Transfer, AtomicsFromTwoContextsLoseNoUpdate) {
  constexpr uint64_t kEach = 2000;
  auto& word = *reinterpret_cast<uint64_t*>(&remote.bytes[2 * kPage]);
  word = 0;
  std::vector<std::thread> threads;
  for (ibv_context* own : {context, ibv_open_device(context->device)}) {
    context = own;
    pd = ibv_alloc_pd(own);
    Connect();
    const ibv_mr* mr = ibv_reg_mr(pd, &word, sizeof word, kEveryAccess);
    threads.emplace_back([&word, mr, end = a, result = NewBuffer(8)] {
      ibv_send_wr wr =
          Rdma(IBV_WR_ATOMIC_FETCH_AND_ADD, reinterpret_cast<uint64_t>(&word), mr->rkey);
      wr.send_flags = IBV_SEND_SIGNALED;
      for (uint64_t done = 0; done < kEach; done += 50) {
        for (int i = 0; i < 50; ++i) Post(end, wr, {result.sge(0, 8)});
        for (int i = 0; i < 50; ++i) ASSERT_EQ(NextCompletion(end.cq).status, IBV_WC_SUCCESS);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(word, 2 * kEach);
}

TEST_F(Transfer, TheLastByteOfAWriteLandsLast) {
  Connect();
  for (uint8_t round = 1; round < 200; ++round) {
    const size_t size = round % 2 == 0 ? 3000 : 20 * kPage;
    std::ranges::fill(local.bytes, round);
    remote.bytes[size - 1] = 0;
    ibv_send_wr wr = Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey);
    wr.send_flags = IBV_SEND_SIGNALED;
    Post(a, wr, {local.sge(0, size)});
    ASSERT_TRUE(
        Eventually([&] { return std::atomic_ref(remote.bytes[size - 1]).load() == round; }));
    const auto written = remote.bytes.first(size - 8);
    ASSERT_TRUE(
        std::all_of(written.rbegin(), written.rend(), [&](uint8_t byte) { return byte == round; }));
    NextCompletion(a.cq);
  }
}

TEST_F(Transfer, InlineDataAndItsListMayBeFreedAtOnce) {
  Connect();
  std::array<char, 12> text{"hello world"};
  const auto at = [&](size_t offset) { return reinterpret_cast<uint64_t>(&text[offset]); };
  ASSERT_EQ(Post(a, {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE},
                 {{at(0), 5, 0}, {at(5), 7, 0}}),
            0);
  text.fill('x');
  PostReceive(b, {remote.sge(0, 64)});
  EXPECT_EQ(NextCompletion(b.cq).byte_len, 12);
  EXPECT_STREQ(reinterpret_cast<char*>(remote.bytes.data()), "hello world");
}

TEST_F(Transfer, OnlySignalledRequestsComplete) {
  Connect();
  for (uint64_t id = 1; id <= 9; ++id) {
    Post(a,
         {.wr_id = id,
          .opcode = IBV_WR_RDMA_WRITE,
          .send_flags = id % 3 == 0 ? unsigned{IBV_SEND_SIGNALED} : 0U},
         {});
  }
  for (const uint64_t id : {3, 6, 9}) EXPECT_EQ(NextCompletion(a.cq).wr_id, id);
}

TEST_F(Transfer, ThreadsShareAQpAndACq) {
  Connect();
  std::atomic<uint64_t> sum = 0;
  std::vector<std::thread> threads;
  threads.reserve(4);
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&] {
      for (uint64_t id = 1; id <= 1000; ++id) {
        ASSERT_EQ(
            Post(a, {.wr_id = id, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED},
                 {}),
            0);
        sum += NextCompletion(a.cq).wr_id;
        if (id % 100 == 0) ibv_dereg_mr(NewBuffer(kPage).mr);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(sum, 4 * 500500);
}

TEST_F(Transfer, AShortReceiveFailsBothEnds) {
  Connect();
  PostReceive(b, {remote.sge(0, 10)});
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {local.sge(0, 11)}), IBV_WC_REM_INV_REQ_ERR);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(StateOf(a), IBV_QPS_ERR);
  EXPECT_EQ(StateOf(b), IBV_QPS_ERR);
}

TEST_F(Transfer, WithNoReceiveFiniteRetriesEndAndSevenWaits) {
  Connect({.rnr_retry = 3});
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {}), IBV_WC_RNR_RETRY_EXC_ERR);
  Connect();
  Post(a, {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED}, {});
  usleep(100'000);
  PostReceive(b, {});
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
}

TEST_F(Transfer, ABadRkeyChangesNothingAndRaisesAnEvent) {
  Connect();
  const std::vector<uint8_t> before = remote.copy(0, 64);
  EXPECT_EQ(Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey ^ 1), {local.sge(0, 64)}),
            denied());
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_ACCESS_ERR);
  EXPECT_EQ(remote.copy(0, 64), before);
}

TEST_F(Transfer, APeerThatIsGoneExhaustsTheRetries) {
  Connect();
  ASSERT_EQ(ibv_destroy_qp(b.qp), 0);
  for (int i = 0; i < 2; ++i) Post(a, {.opcode = IBV_WR_RDMA_WRITE}, {});
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_RETRY_EXC_ERR);
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_WR_FLUSH_ERR);
}

TEST_F(Transfer, WorkPostedToAQpInErrorIsFlushed) {
  Connect();
  ASSERT_EQ(MoveTo(a, IBV_QPS_ERR), 0);
  for (const bool receive : {true, false, true}) {
    usleep(20'000);  // This lets the worker fall asleep.
    ASSERT_EQ(receive ? PostReceive(a, {}, 7) : Post(a, {.wr_id = 7, .opcode = IBV_WR_SEND}, {}),
              0);
    const ibv_wc flushed = NextCompletion(a.cq);
    EXPECT_EQ(flushed.status, IBV_WC_WR_FLUSH_ERR);
    EXPECT_EQ(flushed.wr_id, 7);
  }
}

TEST_F(Transfer, ASendPostedJustBeforeItsQpGoesStillLeaves) {
  for (int round = 0; round < 100; ++round) {
    Connect();
    PostReceive(b, {remote.sge(0, 8)});
    Post(a, {.opcode = IBV_WR_SEND}, {local.sge(0, 8)});
    ASSERT_EQ(round % 2 == 0 ? ibv_destroy_qp(a.qp) : MoveTo(a, IBV_QPS_ERR), 0);
    ASSERT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  }
}

// perftest 25.01 posts such receives to an SRQ, and rxe and siw accept them.
TEST_F(Transfer, AReceiveMayRunPastItsRegionButAMessageMayNot) {
  for (const size_t size : {size_t{8}, 3 * kPage}) {
    Connect();
    const size_t start = remote.bytes.size() - size;
    ibv_sge overlong = remote.sge(start, size);
    overlong.length *= 2;
    std::ranges::copy(Map(size).first(size), local.bytes.begin());
    for (int i = 0; i < 2; ++i) PostReceive(b, {overlong});
    EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {local.sge(0, size)}), IBV_WC_SUCCESS);
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
    EXPECT_EQ(remote.copy(start, size), local.copy(0, size));
    Post(a, {.opcode = IBV_WR_SEND}, {local.sge(0, size + 1)});
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_PROT_ERR);
  }
}

TEST_F(Transfer, AQpWorksAgainAfterReset) {
  Connect();
  PostReceive(b, {}, 1);
  Post(a, {.opcode = IBV_WR_RDMA_WRITE}, {{0, 1, 0}});
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_LOC_PROT_ERR);
  for (const Endpoint& end : {a, b}) ASSERT_EQ(MoveTo(end, IBV_QPS_RESET), 0);
  MoveToRts(a, b.qp->qp_num, {});
  MoveToRts(b, a.qp->qp_num, {});
  PostReceive(b, {}, 2);
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {}), IBV_WC_SUCCESS);
  EXPECT_EQ(NextCompletion(b.cq).wr_id, 2);
}

TEST_F(Transfer, SqdHoldsNewWorkUntilRts) {
  Connect();
  ibv_qp_attr drain{.qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1};
  ASSERT_EQ(ibv_modify_qp(a.qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
  EXPECT_EQ(NextEvent(), IBV_EVENT_SQ_DRAINED);
  ASSERT_EQ(Post(a, {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, {}), 0);
  usleep(20'000);
  ibv_wc none{};
  EXPECT_EQ(ibv_poll_cq(a.cq, 1, &none), 0);
  ASSERT_EQ(MoveTo(a, IBV_QPS_RTS), 0);
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
}

TEST_F(Transfer, AFullSendQueueStopsAtTheFirstThatDoesNotFit) {
  Connect({.depth = 4});
  std::array<ibv_send_wr, 6> chain{};
  for (size_t i = 0; i < chain.size(); ++i) {
    chain[i] = {.wr_id = i,
                .next = i < 5 ? &chain[i + 1] : nullptr,
                .opcode = IBV_WR_RDMA_WRITE,
                .send_flags = IBV_SEND_SIGNALED};
  }
  ibv_send_wr* bad = nullptr;
  EXPECT_EQ(ibv_post_send(a.qp, chain.data(), &bad), ENOMEM);
  EXPECT_EQ(bad, &chain[4]);
  for (uint64_t id = 0; id < 4; ++id) EXPECT_EQ(NextCompletion(a.cq).wr_id, id);
  EXPECT_EQ(ibv_post_send(a.qp, bad, &bad), 0);
}

TEST_F(Transfer, ARequestThatTheQpCannotTakeIsRefusedAtOnce) {
  const Endpoint fresh = NewEndpoint({});
  EXPECT_EQ(Post(fresh, {.opcode = IBV_WR_SEND}, {}), EINVAL);
  EXPECT_EQ(PostReceive(fresh, {}), EINVAL);
  Connect({.type = IBV_QPT_UC});
  EXPECT_EQ(Post(a, {.opcode = IBV_WR_RDMA_READ}, {}), EINVAL);
  EXPECT_EQ(Post(a, {.opcode = IBV_WR_TSO}, {}), EINVAL);
  EXPECT_EQ(Post(a, {.opcode = IBV_WR_SEND}, std::vector(5, local.sge(0, 1))), EINVAL);
  EXPECT_EQ(Post(a, {.opcode = IBV_WR_SEND, .send_flags = IBV_SEND_INLINE}, {local.sge(0, 2000)}),
            EINVAL);
  EXPECT_EQ(PostReceive(a, std::vector(5, local.sge(0, 1))), EINVAL);
  EXPECT_EQ(Do({.opcode = IBV_WR_RDMA_WRITE}, {}), IBV_WC_SUCCESS);
}

// The rxe provider's versions of these setters get the length wrong.
TEST_F(Transfer, BuildersTakeListsOfEntriesAndOfInlineData) {
  Connect({.send_ops_flags = IBV_QP_EX_WITH_SEND});
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(a.qp);
  const std::array entries{local.sge(0, 10), local.sge(10, 1)};
  const std::array<ibv_data_buf, 2> parts{{{local.bytes.data(), 10}, {&local.bytes[10], 1}}};
  ibv_wr_start(qp);
  ibv_wr_send(qp);
  ibv_wr_set_sge_list(qp, entries.size(), entries.data());
  ibv_wr_send(qp);
  ibv_wr_set_inline_data_list(qp, parts.size(), parts.data());
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  for (const size_t offset : {0, 100}) {
    PostReceive(b, {remote.sge(offset, 64)});
    EXPECT_EQ(NextCompletion(b.cq).byte_len, 11);
    EXPECT_EQ(remote.copy(offset, 11), local.copy(0, 11));
  }
}

TEST_F(Transfer, ABatchThatFailsOrIsAbortedPostsNothing) {
  Connect({.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_ATOMIC_WRITE});
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(a.qp);
  qp->wr_flags = IBV_SEND_SIGNALED;
  const auto start = [&](uint64_t id) {
    ibv_wr_start(qp);
    qp->wr_id = id;
    ibv_wr_atomic_write(qp, remote.mr->rkey, remote.address(), local.bytes.data());
  };
  start(1);
  ibv_wr_abort(qp);
  start(2);
  ibv_wr_rdma_write(qp, 0, 0);
  ibv_wr_set_inline_data(qp, local.bytes.data(), 2000);
  EXPECT_EQ(ibv_wr_complete(qp), EINVAL);
  start(3);
  EXPECT_EQ(ibv_wr_complete(qp), 0);
  const ibv_wc completion = NextCompletion(a.cq);
  EXPECT_EQ(completion.wr_id, 3);
  EXPECT_EQ(completion.opcode, IBV_WC_ATOMIC_WRITE);
  EXPECT_EQ(remote.copy(0, 8), local.copy(0, 8));
}

class Datagram : public Verbs {
 protected:
  ibv_wc_status SendTo(ibv_ah_attr address, uint32_t qp, uint32_t qkey, size_t size) {
    ibv_send_wr wr{.opcode = IBV_WR_SEND};
    wr.wr.ud = {ibv_create_ah(pd, &address), qp, qkey};
    return Do(wr, {local.sge(0, size)});
  }
};

TEST_F(Datagram, ItsHeaderLeadsBackToTheSender) {
  Connect({.type = IBV_QPT_UD});
  for (const uint8_t gid : {uint8_t{0}, uint8_t{1}}) {
    PostReceive(b, {remote.sge(0, 140)});
    ASSERT_EQ(SendTo(AddressOfSelf(gid), b.qp->qp_num, kQkey, 100), IBV_WC_SUCCESS);
    ibv_wc received = NextCompletion(b.cq);
    EXPECT_EQ(received.byte_len, 140);
    EXPECT_EQ(received.src_qp, a.qp->qp_num);
    EXPECT_EQ(received.sl, 1 + gid) << "the IP version";
    EXPECT_EQ(remote.copy(40, 100), local.copy(0, 100));
    ibv_ah_attr back{};
    ASSERT_EQ(ibv_init_ah_from_wc(context, 1, &received,
                                  reinterpret_cast<ibv_grh*>(remote.bytes.data()), &back),
              0);
    EXPECT_EQ(back.grh.sgid_index, gid);
  }
}

TEST_F(Datagram, AWrongQpOrQkeyIsDroppedAndOneTooLongFails) {
  Connect({.type = IBV_QPT_UD});
  PostReceive(b, {remote.sge(0, 140)});
  EXPECT_EQ(SendTo(AddressOfSelf(), b.qp->qp_num ^ 0x800000, kQkey, 1), IBV_WC_SUCCESS);
  EXPECT_EQ(SendTo(AddressOfSelf(), b.qp->qp_num, kQkey + 1, 2), IBV_WC_SUCCESS);
  EXPECT_EQ(SendTo(AddressOfSelf(), b.qp->qp_num, 0x80000000, 3), IBV_WC_SUCCESS)
      << "the QP's own Q_Key";
  EXPECT_EQ(NextCompletion(b.cq).byte_len, 43);
  EXPECT_EQ(SendTo(AddressOfSelf(), b.qp->qp_num, kQkey, 4097), IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(StateOf(a), IBV_QPS_SQE);
}

TEST_F(Datagram, OneTooLongForItsReceiveIsDroppedAndTheReceiveTakesTheNext) {
  Connect({.type = IBV_QPT_UD});
  PostReceive(b, {remote.sge(0, 140)}, 1);
  PostReceive(b, {remote.sge(0, 140)}, 2);
  for (const uint32_t length : {101, 100, 500})
    SendTo(AddressOfSelf(), b.qp->qp_num, kQkey, length);
  const ibv_wc first = NextCompletion(b.cq);
  EXPECT_EQ(std::tuple(first.wr_id, first.status, first.byte_len),
            std::tuple(1, IBV_WC_SUCCESS, 140));
  ASSERT_EQ(MoveTo(b, IBV_QPS_ERR), 0);
  const ibv_wc second = NextCompletion(b.cq);
  EXPECT_EQ(std::tuple(second.wr_id, second.status), std::tuple(2, IBV_WC_WR_FLUSH_ERR));
}

TEST_F(Datagram, OneTooLongForASharedReceiveFailsThatAndNotTheQp) {
  ibv_srq_init_attr shape{.attr = {.max_wr = 4, .max_sge = 1}};
  Connect({.type = IBV_QPT_UD}, {.type = IBV_QPT_UD, .srq = ibv_create_srq(pd, &shape)});
  for (const auto& [length, status] : {std::pair(101, IBV_WC_LOC_LEN_ERR), {100, IBV_WC_SUCCESS}}) {
    PostReceive(b, {remote.sge(0, 140)});
    SendTo(AddressOfSelf(), b.qp->qp_num, kQkey, length);
    EXPECT_EQ(NextCompletion(b.cq).status, status);
  }
}

// An address handle needs a neighbour that answers, so these go silent afterwards.
TEST_F(Datagram, HostsThatNoLongerAnswerDoNotStarveTheOthers) {
  Connect({.type = IBV_QPT_UD});
  const auto change_neighbours = [&](const std::string& how) {
    const std::string script = "for n in $(seq 100 115); do ip neigh " + how +
                               " 192.0.2.$n lladdr 2:0:0:0:0:1 dev $(cat " +
                               context->device->ibdev_path + "/parent) || exit; done";
    return std::system(script.c_str());
  };
  ASSERT_EQ(change_neighbours("replace"), 0);
  std::vector<ibv_ah*> handles;
  for (ibv_ah_attr nobody = AddressOfSelf(); handles.size() < 16;) {
    nobody.grh.dgid.raw[15] = static_cast<uint8_t>(100 + handles.size());
    ASSERT_NE(handles.emplace_back(ibv_create_ah(pd, &nobody)), nullptr);
  }
  ASSERT_EQ(change_neighbours("delete"), 0);
  for (size_t i = 0; i < 8000; ++i) {
    ibv_send_wr wr{.opcode = IBV_WR_SEND};
    wr.wr.ud = {handles[i % handles.size()], 5, kQkey};
    ASSERT_EQ(Do(wr, {local.sge(0, 1)}), IBV_WC_SUCCESS);
  }
  PostReceive(b, {remote.sge(0, 140)});
  SendTo(AddressOfSelf(), b.qp->qp_num, kQkey, 1);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
}

// This case also shows that a program which has given up root can still open a device.
TEST_F(Datagram, OnlyRootMayTakeTheConnectionManagersQkey) {
  ASSERT_EQ(seteuid(65534), 0);
  SetUp();
  ASSERT_EQ(seteuid(0), 0);
  ibv_qp_attr attributes{.qp_state = IBV_QPS_INIT, .qkey = 0x80010000, .port_num = 1};
  EXPECT_EQ(ibv_modify_qp(NewEndpoint({.type = IBV_QPT_UD}).qp, &attributes,
                          IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY),
            EPERM);
}

TEST_F(Datagram, AGroupReachesEachMemberOnce) {
  Connect({.type = IBV_QPT_UD});
  const Endpoint c = NewEndpoint({.type = IBV_QPT_UD});
  MoveToRts(c, 0, {.type = IBV_QPT_UD});
  ibv_ah_attr group = AddressOfSelf();
  group.grh.dgid.raw[12] = 239;
  for (const Endpoint& member : {b, c, c}) {
    ASSERT_EQ(ibv_attach_mcast(member.qp, &group.grh.dgid, 0), 0);
    PostReceive(member, {remote.sge(0, 140)});
  }
  EXPECT_EQ(ibv_destroy_qp(b.qp), EBUSY);
  SendTo(group, 0xffffff, kQkey, 1);
  for (const Endpoint& member : {b, c}) EXPECT_EQ(NextCompletion(member.cq).byte_len, 41);
  EXPECT_EQ(ibv_detach_mcast(b.qp, &group.grh.dgid, 0), 0);
  EXPECT_EQ(ibv_detach_mcast(b.qp, &group.grh.dgid, 0), EINVAL);
  PostReceive(b, {remote.sge(0, 140)});
  SendTo(group, 0xffffff, kQkey, 2);
  EXPECT_EQ(NextCompletion(c.cq).byte_len, 42);
  SendTo(AddressOfSelf(), b.qp->qp_num, kQkey, 3);
  EXPECT_EQ(NextCompletion(b.cq).byte_len, 43) << "it has left the group";
}

}  // namespace
}  // namespace verbsd::api
