#include <sys/mman.h>

#include <fstream>
#include <random>
#include <thread>

#include "tests/harness/api/fixture.h"
#include "verbs_shim/abi/rings.h"

// CQs, their events, SRQs, and the objects' lifetimes.
namespace verbsd::api {
namespace {

class Queues : public Verbs {
 protected:
  void CompleteOnA(uint64_t first_id, uint64_t count) {
    for (uint64_t id = first_id; id < first_id + count; ++id) {
      ASSERT_EQ(
          Post(a, {.wr_id = id, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, {}),
          0);
    }
    // A SEND's receive completes on `b`'s CQ, and only after the WRITEs have been executed.
    for (int round = 0; round < 2; ++round) {
      PostReceive(b, {});
      Post(a, {.opcode = IBV_WR_SEND}, {});
      NextCompletion(b.cq);
    }
  }

  ibv_cq* NewCqWithChannel() {
    channel = ibv_create_comp_channel(context);
    return ibv_create_cq(context, 256, nullptr, channel, 0);
  }

  bool TakeEvent(int timeout_ms) {
    ibv_cq* cq = nullptr;
    void* unused = nullptr;
    if (!IsReadable(channel->fd, timeout_ms)) return false;
    if (ibv_get_cq_event(channel, &cq, &unused) != 0) return false;
    ibv_ack_cq_events(cq, 1);
    return true;
  }

  ibv_srq* NewSrq(uint32_t depth) {
    ibv_srq_init_attr attributes{.attr = {.max_wr = depth, .max_sge = 2}};
    return ibv_create_srq(pd, &attributes);
  }

  ibv_comp_channel* channel = nullptr;
};

TEST_F(Queues, WhatIsInUseCannotBeDestroyed) {
  ibv_cq* cq = NewCqWithChannel();
  ibv_srq* srq = NewSrq(4);
  const Endpoint end = NewEndpoint({.cq = cq, .srq = srq});
  EXPECT_EQ(ibv_destroy_comp_channel(channel), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(cq), EBUSY);
  EXPECT_EQ(ibv_destroy_srq(srq), EBUSY);
  EXPECT_EQ(ibv_dealloc_pd(pd), EBUSY);
  EXPECT_EQ(ibv_destroy_qp(end.qp), 0);
  EXPECT_EQ(ibv_destroy_srq(srq), 0);
  EXPECT_EQ(ibv_destroy_cq(cq), 0);
  EXPECT_EQ(ibv_destroy_comp_channel(channel), 0);
  EXPECT_EQ(ibv_dereg_mr(local.mr) | ibv_dereg_mr(remote.mr) | ibv_dealloc_pd(pd), 0);
}

TEST_F(Queues, TheAdvertisedLimitsAreTheRealOnes) {
  ibv_device_attr device{};
  ASSERT_EQ(ibv_query_device(context, &device), 0);
  ibv_cq* cq = ibv_create_cq(context, device.max_cqe, nullptr, nullptr, 0);
  ASSERT_NE(cq, nullptr);
  EXPECT_EQ(ibv_create_cq(context, device.max_cqe + 1, nullptr, nullptr, 0), nullptr);
  const auto depth = static_cast<uint32_t>(device.max_qp_wr);
  const auto sges = static_cast<uint32_t>(device.max_sge);
  const auto creates = [&](const ibv_qp_cap& capacity) {
    ibv_qp_init_attr attributes{
        .send_cq = cq, .recv_cq = cq, .cap = capacity, .qp_type = IBV_QPT_RC};
    return ibv_create_qp(pd, &attributes) != nullptr;
  };
  EXPECT_TRUE(creates({depth, depth, sges, sges, 1024}));
  EXPECT_FALSE(creates({depth + 1, 1, 1, 1, 0}));
  EXPECT_FALSE(creates({1, 1, 1, sges + 1, 0}));
  EXPECT_FALSE(creates({1, 1, 1, 1, 1025}));
  EXPECT_EQ(errno, EINVAL);
}

TEST_F(Queues, ArmingGivesOneEventAndSolicitedOnlyWaitsForOne) {
  Connect({}, {.cq = NewCqWithChannel()});
  const auto send = [&](unsigned flags) {
    PostReceive(b, {});
    EXPECT_EQ(Do({.opcode = IBV_WR_SEND, .send_flags = flags}, {}), IBV_WC_SUCCESS);
  };
  ibv_req_notify_cq(b.cq, 0);
  send(0);
  EXPECT_TRUE(TakeEvent(10'000));
  send(0);
  EXPECT_FALSE(TakeEvent(20));
  ibv_req_notify_cq(b.cq, 1);
  send(0);
  EXPECT_FALSE(TakeEvent(20));
  send(IBV_SEND_SOLICITED);
  EXPECT_TRUE(TakeEvent(10'000));
}

TEST_F(Queues, AnUnreadEventDiesWithItsCq) {
  Connect({.cq = NewCqWithChannel()}, {});
  ibv_req_notify_cq(a.cq, 0);
  CompleteOnA(0, 1);
  ASSERT_TRUE(IsReadable(channel->fd, 10'000));
  ASSERT_EQ(ibv_destroy_qp(a.qp), 0);
  EXPECT_EQ(ibv_destroy_cq(a.cq), 0);
  EXPECT_FALSE(IsReadable(channel->fd, 0));
}

TEST_F(Queues, ADestroyedQpsCompletionsGoAndTheOthersStay) {
  ibv_cq* shared = ibv_create_cq(context, 16, nullptr, nullptr, 0);
  std::vector<ibv_qp*> qps;
  for (const uint64_t first_id : {0, 2, 4}) {
    Connect({.cq = shared}, {});
    CompleteOnA(first_id, 2);
    qps.push_back(a.qp);
  }
  ASSERT_EQ(ibv_destroy_qp(qps[1]), 0);
  CompleteOnA(6, 1);
  for (const uint64_t id : {0, 1, 4, 5, 6}) EXPECT_EQ(NextCompletion(shared).wr_id, id);
}

TEST_F(Queues, ACqIsBusyUntilItsLastQpHasWhollyGone) {
  ibv_cq_init_attr_ex shape{.cqe = 16};
  ibv_cq_ex* cq = ibv_create_cq_ex(context, &shape);
  a = NewEndpoint({.cq = ibv_cq_ex_to_cq(cq)});
  ASSERT_EQ(MoveTo(a, IBV_QPS_ERR), 0);
  ASSERT_EQ(Post(a, {.opcode = IBV_WR_SEND}, {}), 0);
  // Until ibv_end_poll, the other thread cannot remove the QP's completions from the CQ.
  ibv_poll_cq_attr plain{};
  ASSERT_TRUE(Eventually([&] { return ibv_start_poll(cq, &plain) == 0; }));
  std::thread destroyer([&] { EXPECT_EQ(ibv_destroy_qp(a.qp), 0); });
  for (int i = 0; i < 50; ++i, usleep(500)) ASSERT_EQ(ibv_destroy_cq(a.cq), EBUSY);
  ibv_end_poll(cq);
  destroyer.join();
  EXPECT_EQ(ibv_destroy_cq(a.cq), 0);
}

TEST_F(Queues, ModerationWaitsForTheCountOrThePeriod) {
  Connect({.cq = NewCqWithChannel()}, {});
  ibv_modify_cq_attr moderation{IBV_CQ_ATTR_MODERATE, {.cq_count = 8, .cq_period = 60'000}};
  ASSERT_EQ(ibv_modify_cq(a.cq, &moderation), 0);
  ibv_req_notify_cq(a.cq, 0);
  CompleteOnA(0, 1);
  EXPECT_TRUE(TakeEvent(10'000)) << "the period";

  // Arming before each completion would otherwise give an event for each.
  int events = 0;
  for (int i = 0; i < 200; ++i) {
    ibv_req_notify_cq(a.cq, 0);
    CompleteOnA(0, 1);
    NextCompletion(a.cq);
    events += TakeEvent(0) ? 1 : 0;
  }
  while (events < 20 && TakeEvent(10'000)) ++events;
  EXPECT_THAT(events, testing::AllOf(testing::Ge(20), testing::Le(100)));
}

TEST_F(Queues, ResizingACqKeepsItsCompletions) {
  Connect({.cq = ibv_create_cq(context, 7, nullptr, nullptr, 0)}, {});
  CompleteOnA(0, 6);
  EXPECT_EQ(NextCompletion(a.cq).wr_id, 0);
  EXPECT_EQ(ibv_resize_cq(a.cq, 2), EINVAL);
  ASSERT_EQ(ibv_resize_cq(a.cq, 40), 0);
  CompleteOnA(6, 30);
  for (uint64_t id = 1; id < 36; ++id) EXPECT_EQ(NextCompletion(a.cq).wr_id, id);
}

TEST_F(Queues, ACqDoesNotShrinkBelowTheCompletionsOfWhatWasJustPosted) {
  Connect({.cq = ibv_create_cq(context, 7, nullptr, nullptr, 0)}, {});
  ASSERT_EQ(MoveTo(a, IBV_QPS_ERR), 0);
  for (int round = 0; round < 200; ++round) {
    for (int i = 0; i < 6; ++i) Post(a, {.opcode = IBV_WR_RDMA_WRITE}, {});
    ASSERT_EQ(ibv_resize_cq(a.cq, 1), EINVAL);
    for (int i = 0; i < 6; ++i) ASSERT_EQ(NextCompletion(a.cq).status, IBV_WC_WR_FLUSH_ERR);
  }
}

TEST_F(Queues, OverrunIsAnEventAndFailsTheQp) {
  Connect({.cq = ibv_create_cq(context, 3, nullptr, nullptr, 0)}, {});
  for (int i = 0; i <= a.cq->cqe; ++i)
    Post(a, {.opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED}, {});
  EXPECT_EQ(NextEvent(), IBV_EVENT_CQ_ERR);
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_FATAL);
  EXPECT_EQ(StateOf(b), IBV_QPS_RTS);
}

// The rxe provider's polling invents completions after a batch that ends in ENOENT. The shim
// installs its own functions in a context's first CQ by a different path than in later CQs.
TEST_F(Queues, AnExtendedCqGivesEachCompletionOnce) {
  for (int round = 0; round < 2; ++round) {
    ibv_cq_init_attr_ex attributes{.cqe = 16, .wc_flags = IBV_WC_EX_WITH_QP_NUM};
    ibv_cq_ex* cq = ibv_create_cq_ex(context, &attributes);
    ibv_poll_cq_attr none{};
    EXPECT_EQ(ibv_start_poll(cq, &none), ENOENT);
    Connect({.cq = ibv_cq_ex_to_cq(cq)}, {});
    CompleteOnA(0, 3);
    std::vector<uint64_t> ids;
    for (int more = ibv_start_poll(cq, &none); more == 0; more = ibv_next_poll(cq)) {
      ids.push_back(cq->wr_id);
      EXPECT_EQ(ibv_req_notify_cq(a.cq, 0), 0);
      EXPECT_EQ(ibv_wc_read_qp_num(cq), a.qp->qp_num);
      EXPECT_EQ(ibv_wc_read_opcode(cq), IBV_WC_RDMA_WRITE);
    }
    ibv_end_poll(cq);
    EXPECT_THAT(ids, testing::ElementsAre(0, 1, 2));
    EXPECT_EQ(ibv_start_poll(cq, &none), ENOENT);
  }
}

TEST_F(Queues, ABatchOfPollingMayCallVerbsWhileAResizeWaits) {
  ibv_cq_init_attr_ex attributes{.cqe = 16};
  ibv_cq_ex* cq = ibv_create_cq_ex(context, &attributes);
  Connect({.cq = ibv_cq_ex_to_cq(cq)}, {});
  CompleteOnA(0, 2);
  ibv_poll_cq_attr none{};
  ASSERT_EQ(ibv_start_poll(cq, &none), 0);
  std::thread resizer([&] { EXPECT_EQ(ibv_resize_cq(a.cq, 100), 0); });
  usleep(20'000);
  EXPECT_NE(ibv_alloc_pd(context), nullptr);
  ibv_end_poll(cq);
  resizer.join();
  EXPECT_EQ(NextCompletion(a.cq).wr_id, 1);
}

TEST_F(Queues, AnSrqWarnsAtItsLimitAndKeepsItsReceivesWhenResized) {
  ibv_srq* srq = NewSrq(4);
  Connect({}, {.srq = srq});
  for (uint64_t id = 0; id < 4; ++id) ASSERT_EQ(PostReceive(b, {}, id), 0);
  EXPECT_EQ(PostReceive(b, {}), ENOMEM);
  ibv_srq_attr attributes{.max_wr = 2};
  EXPECT_EQ(ibv_modify_srq(srq, &attributes, IBV_SRQ_MAX_WR), EINVAL);
  attributes = {.max_wr = 16, .srq_limit = 3};
  ASSERT_EQ(ibv_modify_srq(srq, &attributes, IBV_SRQ_MAX_WR | IBV_SRQ_LIMIT), 0);
  ASSERT_EQ(PostReceive(b, {}, 4), 0);
  for (uint64_t id = 0; id < 5; ++id) {
    ASSERT_EQ(Do({.opcode = IBV_WR_SEND}, {}), IBV_WC_SUCCESS);
    EXPECT_EQ(NextCompletion(b.cq).wr_id, id);
    if (id == 2) {
      EXPECT_EQ(NextEvent(), IBV_EVENT_SRQ_LIMIT_REACHED);
    }
    EXPECT_EQ(NextEvent(0), std::nullopt);
  }
  ASSERT_EQ(ibv_query_srq(srq, &attributes), 0);
  EXPECT_EQ(attributes.srq_limit, 0);
}

TEST_F(Queues, AQpThatFailsLeavesItsSrqAlone) {
  ibv_srq* srq = NewSrq(4);
  Connect({}, {.srq = srq});
  PostReceive(b, {}, 9);
  for (int twice = 0; twice < 2; ++twice) ASSERT_EQ(MoveTo(b, IBV_QPS_ERR), 0);
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_LAST_WQE_REACHED);
  EXPECT_EQ(NextEvent(20), std::nullopt);
  Connect({}, {.cq = b.cq, .srq = srq});
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {}), IBV_WC_SUCCESS);
  const ibv_wc received = NextCompletion(b.cq);
  EXPECT_EQ(received.wr_id, 9);
  EXPECT_EQ(received.status, IBV_WC_SUCCESS);
}

// A program that writes to its rings itself.
class BrokenRings : public Queues {
 protected:
  // Returns the send ring whose first WR has this ID. Each such ring starts a page of the arena.
  static abi::RingHeader* FindSendRing(uint64_t wr_id) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (line.find("verbsd-rings") == std::string::npos) continue;
      auto* start = reinterpret_cast<uint8_t*>(std::stoull(line, nullptr, 16));
      const auto* end =
          reinterpret_cast<uint8_t*>(std::stoull(line.substr(line.find('-') + 1), nullptr, 16));
      std::vector<uint8_t> in_use(static_cast<size_t>(end - start) / kPage);
      mincore(start, in_use.size() * kPage, in_use.data());
      for (size_t page = 0; page < in_use.size(); ++page) {
        auto* ring = reinterpret_cast<abi::RingHeader*>(start + page * kPage);
        if (in_use[page] != 0 && FirstEntry(ring).wr_id == wr_id) return ring;
      }
    }
    return nullptr;
  }
  static abi::SendEntry& FirstEntry(abi::RingHeader* ring) {
    return *reinterpret_cast<abi::SendEntry*>(ring + 1);
  }

  // Leaves `b` in SQD with one WR posted, for the test to corrupt before the worker reads it.
  abi::SendEntry& HeldRequest() {
    Connect();
    MoveTo(b, IBV_QPS_SQD);
    ibv_send_wr wr = Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey);
    wr.wr_id = ~uint64_t{b.qp->qp_num};
    Post(b, wr, {local.sge(0, 8)});
    send_ring = FindSendRing(wr.wr_id);
    return FirstEntry(send_ring);
  }

  void TearDown() override {
    Connect();
    EXPECT_EQ(Do({.opcode = IBV_WR_RDMA_WRITE}, {}), IBV_WC_SUCCESS) << "other QPs must go on";
    Queues::TearDown();
  }

  abi::RingHeader* send_ring = nullptr;
};

TEST_F(BrokenRings, AnImpossibleIndexFailsOnlyItsQp) {
  HeldRequest();
  send_ring->producer = 1000;
  MoveTo(b, IBV_QPS_RTS);
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_FATAL);
  EXPECT_EQ(StateOf(b), IBV_QPS_ERR);
}

TEST_F(BrokenRings, AMalformedRequestCompletesWithAnError) {
  using Damage = void (*)(abi::SendEntry&);
  for (const Damage damage : std::initializer_list<Damage>{
           [](abi::SendEntry& entry) { entry.opcode = 200; },
           [](abi::SendEntry& entry) { entry.count = 500; },
           [](abi::SendEntry& entry) { entry.flags = IBV_SEND_INLINE, entry.count = 5000; }}) {
    damage(HeldRequest());
    MoveTo(b, IBV_QPS_RTS);
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_QP_OP_ERR);
  }
}

TEST_F(BrokenRings, RandomRequestsAllComplete) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    abi::SendEntry& entry = HeldRequest();
    for (uint8_t& byte : std::span(reinterpret_cast<uint8_t*>(&entry), abi::kCacheLine)) {
      if (random() % 8 == 0) byte = static_cast<uint8_t>(random());
    }
    entry.opcode = static_cast<uint8_t>(random() % 16);
    entry.flags |= IBV_SEND_SIGNALED;
    PostReceive(a, {remote.sge(0, 64)});
    MoveTo(b, IBV_QPS_RTS);
    ASSERT_EQ(NextCompletion(b.cq).wr_id, entry.wr_id);
  }
}

}  // namespace
}  // namespace verbsd::api
