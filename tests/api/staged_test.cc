#include <arpa/inet.h>
#include <fcntl.h>

#include <atomic>
#include <bit>
#include <fstream>
#include <iostream>
#include <thread>

#include "tests/harness/api/fixture.h"

// Each case is run by a Python test in tests/e2e, which controls or inspects the daemon.
namespace verbsd::api {
namespace {

using Staged = Verbs;

// Runs a call on a new thread. The constructor returns once the thread is asleep or done.
class Call {
 public:
  explicit Call(const std::function<void()>& call)
      : thread_([this, call] {
          tid_ = gettid();
          call();
          done_ = true;
        }) {
    EXPECT_TRUE(Eventually([&] { return done_ || asleep(); }));
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() { pthread_cancel(thread_.native_handle()); }

  bool done() const { return done_; }
  bool asleep() const {
    std::string stat;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(tid_) + "/stat"), stat);
    return stat.find(") S ") != std::string::npos;
  }

 private:
  std::atomic<pid_t> tid_ = 0;
  std::atomic<bool> done_ = false;
  std::jthread thread_;
};

TEST_F(Staged, AnEventForAChannelThatWasClosed) {
  ibv_comp_channel* channel = ibv_create_comp_channel(context);
  a = NewEndpoint({.cq = ibv_create_cq(context, 16, nullptr, channel, 0)});
  ASSERT_EQ(MoveTo(a, IBV_QPS_ERR), 0);
  ASSERT_EQ(close(channel->fd), 0);
  ibv_req_notify_cq(a.cq, 0);
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {}), IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(StateOf(a), IBV_QPS_ERR);
}

// The daemon is killed when this case prints "waiting", and restarted when it prints "survived".
TEST_F(Staged, EveryCallReturnsWhenTheDaemonDiesAndTheDeviceOpensAgain) {
  ibv_comp_channel* completions = ibv_create_comp_channel(context);
  Connect({.cq = ibv_create_cq(context, 16, nullptr, completions, 0)}, {});
  ibv_cq_init_attr_ex attributes{.cqe = 16};
  ibv_cq_ex* extended = ibv_create_cq_ex(context, &attributes);
  rdma_event_channel* events = rdma_create_event_channel();
  rdma_cm_id *idle = nullptr, *listener = nullptr;
  sockaddr_in6 own{.sin6_family = AF_INET6,
                   .sin6_addr = std::bit_cast<in6_addr>(AddressOfSelf(2).grh.dgid)};
  ASSERT_EQ(rdma_create_id(events, &idle, nullptr, RDMA_PS_TCP), 0);
  ASSERT_EQ(rdma_bind_addr(idle, reinterpret_cast<sockaddr*>(&own)), 0);
  ASSERT_EQ(rdma_create_id(nullptr, &listener, nullptr, RDMA_PS_TCP), 0);
  ASSERT_EQ(rdma_bind_addr(listener, reinterpret_cast<sockaddr*>(&own)), 0);
  ASSERT_EQ(rdma_listen(listener, 1), 0);

  const std::vector<std::function<bool()>> waits{
      [&] {
        ibv_cq* cq = nullptr;
        void* unused = nullptr;
        return ibv_get_cq_event(completions, &cq, &unused) != 0;
      },
      [&] {
        ibv_async_event event{};
        return ibv_get_async_event(context, &event) == 0 &&
               event.event_type == IBV_EVENT_DEVICE_FATAL;
      },
      [&] {
        ibv_wc completion{};
        int count = 0;
        while (count == 0) count = ibv_poll_cq(b.cq, 1, &completion);
        return count < 0;
      },
      [&] {
        ibv_poll_cq_attr plain{};
        int error = ENOENT;
        while (error == ENOENT) error = ibv_start_poll(extended, &plain);
        return error == EIO;
      },
      [&] {
        int error = 0;
        ibv_port_attr port{};
        for (; error == 0; usleep(1000)) error = ibv_query_port(context, 1, &port);
        return error == EIO;
      },
      [&] {
        rdma_cm_event* event = nullptr;
        return rdma_get_cm_event(events, &event) == 0 &&
               event->event == RDMA_CM_EVENT_DEVICE_REMOVAL && rdma_ack_cm_event(event) == 0;
      },
      [&] {
        rdma_cm_id* request = nullptr;
        return rdma_get_request(listener, &request) != 0;
      }};
  std::vector<std::jthread> threads;
  threads.reserve(waits.size());
  for (size_t i = 0; i < waits.size(); ++i) {
    threads.emplace_back([&, i] { EXPECT_TRUE(waits[i]()) << "wait " << i; });
  }
  std::cerr << "waiting\n";
  threads.clear();

  EXPECT_NE(Post(a, {.opcode = IBV_WR_SEND}, {}), 0);
  EXPECT_NE(PostReceive(b, {}), 0);
  EXPECT_NE(ibv_req_notify_cq(a.cq, 0), 0);
  EXPECT_EQ(ibv_alloc_pd(context), nullptr);
  EXPECT_NE(rdma_listen(idle, 1), 0);
  ibv_destroy_qp(a.qp);
  rdma_destroy_id(idle);
  ibv_close_device(std::exchange(context, nullptr));
  std::cerr << "survived\n";

  ASSERT_TRUE(Eventually([] {
    rdma_event_channel* channel = rdma_create_event_channel();
    if (channel != nullptr) rdma_destroy_event_channel(channel);
    return channel != nullptr;
  }));
  ASSERT_NO_FATAL_FAILURE(SetUp());
  Connect();
  EXPECT_EQ(Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), {local.sge(0, 64)}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(remote.copy(0, 64), local.copy(0, 64));
}

// The daemon is stopped from "opened" to "asked", so that `close` blocks.
TEST_F(Staged, AskingForAnEventWhileTheChannelIsBeingClosed) {
  rdma_event_channel* blocking = rdma_create_event_channel();
  rdma_event_channel* nonblocking = rdma_create_event_channel();
  ASSERT_EQ(fcntl(nonblocking->fd, F_SETFL, O_NONBLOCK), 0);
  std::cerr << "opened\n";
  std::cin.get();

  const Call closing([&] { close(blocking->fd); });
  const Call closing_too([&] { close(nonblocking->fd); });
  rdma_cm_event* event = nullptr;
  const Call waiting([&] { rdma_get_cm_event(blocking, &event); });
  EXPECT_NE(rdma_get_cm_event(nonblocking, &event), 0);
  rdma_cm_id* id = nullptr;
  EXPECT_NE(rdma_create_id(blocking, &id, nullptr, RDMA_PS_TCP), 0);
  EXPECT_EQ(errno, EBADF);
  EXPECT_FALSE(closing.done());
  std::cerr << "asked\n";

  EXPECT_TRUE(Eventually([&] { return closing.done() && closing_too.done(); }));
  EXPECT_TRUE(Eventually([&] { return waiting.done() || waiting.asleep(); }));
  EXPECT_FALSE(waiting.done());
}

}  // namespace
}  // namespace verbsd::api
