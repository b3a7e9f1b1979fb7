#include <chrono>
#include <iostream>
#include <thread>

#include "tests/harness/api/fixture.h"

// Rates that no stock tool measures. Each is recorded as a property, which measures.py reads.
namespace verbsd::api {
namespace {

class Rates : public Verbs {
 protected:
  static void RecordPerSecond(int times, const std::function<void()>& action) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < times; ++i) action();
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    RecordProperty("value", std::to_string(times / taken.count()));
  }

  // Measures a receiver that sleeps on completion events, under a stream of small SENDs.
  void RecordEventsPerCompletion(std::optional<ibv_moderate_cq> moderation) {
    constexpr int kMessages = 30'000;
    ibv_comp_channel* channel = ibv_create_comp_channel(context);
    Connect({}, {.cq = ibv_create_cq(context, 1024, nullptr, channel, 0), .depth = 512});
    if (moderation) {
      ibv_modify_cq_attr attributes{IBV_CQ_ATTR_MODERATE, *moderation};
      ASSERT_EQ(ibv_modify_cq(b.cq, &attributes), 0);
    }
    while (PostReceive(b, {}) == 0) continue;
    ibv_req_notify_cq(b.cq, 0);
    const std::jthread sender([&] {
      for (int i = 0; i < kMessages; ++i) {
        ASSERT_EQ(Do({.opcode = IBV_WR_SEND}, {}), IBV_WC_SUCCESS);
      }
    });

    unsigned events = 0;
    for (int received = 0; received < kMessages; ++events) {
      ibv_cq* cq = nullptr;
      void* unused = nullptr;
      ASSERT_EQ(ibv_get_cq_event(channel, &cq, &unused), 0);
      ibv_req_notify_cq(cq, 0);
      for (ibv_wc completion{}; ibv_poll_cq(cq, 1, &completion) == 1; ++received) {
        PostReceive(b, {});
      }
    }
    ibv_ack_cq_events(b.cq, events);
    RecordProperty("value", std::to_string(1.0 * events / kMessages));
  }
};

TEST_F(Rates, Registrations) {
  const std::span<uint8_t> memory = Map(16 * kPage);
  RecordPerSecond(10'000, [&] {
    ASSERT_EQ(ibv_dereg_mr(ibv_reg_mr(pd, memory.data(), memory.size(), kEveryAccess)), 0);
  });
}

TEST_F(Rates, WindowBinds) {
  Connect();
  ibv_mw* window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
  ibv_mw_bind bind{.send_flags = IBV_SEND_SIGNALED,
                   .bind_info = {remote.mr, remote.address(), kPage, IBV_ACCESS_REMOTE_WRITE}};
  RecordPerSecond(30'000, [&] {
    ASSERT_EQ(ibv_bind_mw(a.qp, window, &bind), 0);
    ASSERT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
  });
}

// Uses each QP once, and then holds them all until the process is killed.
TEST_F(Rates, HoldIdleQps) {
  constexpr int kQps = 10'000;
  ibv_cq* cq = ibv_create_cq(context, 16, nullptr, nullptr, 0);
  for (int i = 0; i < kQps; i += 2) {
    Connect({.cq = cq, .depth = 16});
    for (int end = 0; end < 2; ++end, std::swap(a, b)) {
      ASSERT_EQ(Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), {local.sge(0, 8)}),
                IBV_WC_SUCCESS);
    }
  }
  std::cerr << "holding " << kQps << '\n';
  std::this_thread::sleep_for(std::chrono::minutes(5));
}

TEST_F(Rates, Events) { RecordEventsPerCompletion(std::nullopt); }

TEST_F(Rates, ModeratedEvents) {
  RecordEventsPerCompletion(ibv_moderate_cq{.cq_count = 16, .cq_period = 500});
}

}  // namespace
}  // namespace verbsd::api
