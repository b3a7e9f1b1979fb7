#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <thread>

#include "tests/harness/api/fixture.h"

// Measures WRITEs of a process to itself through a worker on another core, and the machine's limits
// without RDMA. Each figure is recorded as a test property.
namespace verbsd::api {
namespace {

constexpr size_t kBulk = 65536;

double SecondsEach(int times, auto action) {
  const auto start = std::chrono::steady_clock::now();
  for (int i = 1; i <= times; ++i) action(i);
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / times;
}

void Record(double value) { testing::Test::RecordProperty("value", std::to_string(value)); }

class Local : public Verbs {
 protected:
  static constexpr int kBatch = 64;

  void SetUp() override {
    Verbs::SetUp();
    Connect({.depth = 8 * kBatch, .mtu = IBV_MTU_4096});
    for (Buffer* buffer : {&from, &to}) {
      buffer->bytes = Map(kBulk);
      buffer->mr = ibv_reg_mr(pd, buffer->bytes.data(), kBulk, kEveryAccess);
    }
  }

  // WRs count from 1. The last of each batch is signalled, and waits for the sixth batch before.
  void Write(int number, size_t size) {
    ibv_sge sge = from.sge(0, size);
    ibv_send_wr wr = Rdma(IBV_WR_RDMA_WRITE, to.address(), to.mr->rkey);
    wr.sg_list = &sge;
    wr.num_sge = 1;
    const bool ends_batch = number % kBatch == 0;
    wr.send_flags = (ends_batch ? IBV_SEND_SIGNALED : 0) | (size == 8 ? IBV_SEND_INLINE : 0);
    ibv_send_wr* bad = nullptr;
    ASSERT_EQ(ibv_post_send(a.qp, &wr, &bad), 0);
    if (!ends_batch || number <= 6 * kBatch) return;
    ibv_wc completion{};
    while (ibv_poll_cq(a.cq, 1, &completion) == 0) continue;
    ASSERT_EQ(completion.status, IBV_WC_SUCCESS);
  }

  Buffer from, to;
};

// Measures the time from the post until the target word changes.
TEST_F(Local, Latency) {
  const std::atomic_ref seen(*reinterpret_cast<int64_t*>(to.bytes.data()));
  Record(1e6 * SecondsEach(300'000, [&](int64_t number) {
           std::memcpy(from.bytes.data(), &number, sizeof number);
           Write(static_cast<int>(number), 8);
           while (seen != number) continue;
         }));
}

TEST_F(Local, Rate) {
  Record(1e-3 / SecondsEach(4'000'000, [&](int number) { Write(number, 8); }));
}

TEST_F(Local, Bandwidth) {
  Record(8e-9 * kBulk / SecondsEach(100'000, [&](int number) { Write(number, kBulk); }));
  EXPECT_TRUE(std::ranges::equal(from.bytes, to.bytes));
}

void PinToAllowedCpu(cpu_set_t allowed, bool last) {
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  CPU_ZERO(&allowed);
  CPU_SET(last ? cpus.back() : cpus.front(), &allowed);
  ASSERT_EQ(sched_setaffinity(0, sizeof allowed, &allowed), 0);
}

TEST(Bare, RoundTrip) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  PinToAllowedCpu(allowed, false);
  constexpr int kTrips = 1'000'000;
  alignas(128) std::atomic<int> ping = 0;
  alignas(128) std::atomic<int> pong = 0;
  const std::jthread server([&] {
    PinToAllowedCpu(allowed, true);
    for (int number = 1; number <= kTrips; ++number) {
      while (ping != number) continue;
      pong.store(number, std::memory_order_release);
    }
  });
  Record(1e6 * SecondsEach(kTrips, [&](int number) {
           ping.store(number, std::memory_order_release);
           while (pong != number) continue;
         }));
}

// The buffers are page-aligned, like the MRs, since some offsets make a copy many times slower.
TEST(Bare, Copy) {
  alignas(kPage) static std::array<uint8_t, kBulk> from, to;
  from.fill(1);
  Record(8e-9 * kBulk / SecondsEach(200'000, [&](int) {
           std::memcpy(to.data(), from.data(), kBulk);
           asm volatile("" : : "r"(to.data()) : "memory");
         }));
}

}  // namespace
}  // namespace verbsd::api
