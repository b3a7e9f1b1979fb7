#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include <atomic>
#include <csetjmp>
#include <csignal>
#include <filesystem>
#include <thread>

#include "tests/harness/api/fixture.h"

// What a program can do to the shim by accident: cancellation, signals and stray writes.
namespace verbsd::api {
namespace {

class Interruption : public Verbs {
 protected:
  static void Catch(int signal, void (*handler)(int), int flags = 0) {
    struct sigaction action {};
    action.sa_handler = handler;
    action.sa_flags = flags;
    ASSERT_EQ(sigaction(signal, &action, nullptr), 0);
  }

  // An interval of zero stops the timer.
  static void RaiseAlarmEvery(suseconds_t microseconds) {
    const itimerval timer{{0, microseconds}, {0, microseconds}};
    ASSERT_EQ(setitimer(ITIMER_REAL, &timer, nullptr), 0);
  }

  // Returns the id that gets the event.
  rdma_cm_id* CauseCmEvent() const {
    rdma_cm_id* id = nullptr;
    sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    EXPECT_EQ(rdma_create_id(channel, &id, nullptr, RDMA_PS_TCP), 0);
    EXPECT_EQ(rdma_resolve_addr(id, nullptr, reinterpret_cast<sockaddr*>(&loopback), 2000), 0);
    return id;
  }

  // Returns the event's id, or null on failure.
  static rdma_cm_id* TakeCmEvent(rdma_event_channel* from) {
    rdma_cm_event* event = nullptr;
    if (rdma_get_cm_event(from, &event) != 0) return nullptr;
    rdma_cm_id* id = event->id;
    rdma_ack_cm_event(event);
    return id;
  }

  void ExpectEachNewRegionToGetItsOwnKey() {
    Connect();
    for (int i = 0; i < 3; ++i) {
      const Buffer target = NewBuffer(8);
      ASSERT_NE(target.mr, nullptr);
      EXPECT_EQ(Do(Rdma(IBV_WR_RDMA_WRITE, target.address(), target.mr->rkey), {local.sge(0, 8)}),
                IBV_WC_SUCCESS);
    }
  }

  rdma_event_channel* channel = rdma_create_event_channel();
};

// On one CPU, a waiter of the lowest priority wakes only after both the event and the cancellation.
TEST_F(Interruption, AWaitThatIsCancelledAsAnEventComesLosesNoEvent) {
  cpu_set_t here{};
  CPU_SET(sched_getcpu(), &here);
  ASSERT_EQ(sched_setaffinity(0, sizeof here, &here), 0);
  const auto wait = [](void* from) -> void* {
    const sched_param none{};
    pthread_setschedparam(pthread_self(), SCHED_IDLE, &none);
    return TakeCmEvent(static_cast<rdma_event_channel*>(from));
  };
  for (int round = 0; round < 100; ++round) {
    pthread_t waiter{};
    ASSERT_EQ(pthread_create(&waiter, nullptr, wait, channel), 0);
    usleep(1000);
    rdma_cm_id* id = CauseCmEvent();
    pthread_cancel(waiter);
    void* taken = nullptr;
    pthread_join(waiter, &taken);
    if (taken == PTHREAD_CANCELED) {
      ASSERT_TRUE(IsReadable(channel->fd, 10'000)) << "round " << round;
      taken = TakeCmEvent(channel);
    }
    ASSERT_EQ(taken, id);
    ASSERT_EQ(rdma_destroy_id(id), 0);
  }
}

TEST_F(Interruption, ASignalEndsAWaitForACmEventUnlessItsHandlerRestartsCalls) {
  static std::atomic<int> alarms;
  Catch(SIGALRM, [](int) {});
  RaiseAlarmEvery(1000);
  EXPECT_EQ(TakeCmEvent(channel), nullptr);
  EXPECT_EQ(errno, EINTR);

  const auto count = [](int) { ++alarms; };
  Catch(SIGALRM, count, SA_RESTART);
  const std::jthread later([&] {
    EXPECT_TRUE(Eventually([] { return alarms > 10; }));
    CauseCmEvent();
  });
  EXPECT_NE(TakeCmEvent(channel), nullptr);
  RaiseAlarmEvery(0);
}

TEST_F(Interruption, AHandlerMayCallVerbsOrJumpOutOfOne) {
  static ibv_context* device;
  static sigjmp_buf start;
  static std::atomic<int> alarms;
  device = context;
  Catch(SIGALRM, [](int) {
    ibv_port_attr port{};
    if (ibv_query_port(device, 1, &port) != 0) std::abort();
    siglongjmp(start, ++alarms);
  });
  sigsetjmp(start, 1);
  // Only one alarm is pending at a time, however slow the machine is.
  const itimerval once{.it_value = {0, alarms < 200 ? 100 : 0}};
  setitimer(ITIMER_REAL, &once, nullptr);
  for (ibv_port_attr port{}; alarms < 200;) {
    if (ibv_query_port(context, 1, &port) != 0) std::abort();
  }
  ExpectEachNewRegionToGetItsOwnKey();
}

TEST_F(Interruption, NoDescriptorTakesThePlaceOfAClosedStandardStream) {
  const std::array streams{STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO};
  std::array<int, 3> saved{};
  for (const int stream : streams) saved[stream] = dup(stream);
  for (const int stream : streams) close(stream);
  SetUp();
  const bool made =
      ibv_create_comp_channel(context) != nullptr && rdma_create_event_channel() != nullptr;
  const auto taken = std::ranges::count_if(streams, [](int fd) { return fcntl(fd, F_GETFD) >= 0; });
  for (const int stream : streams) dup2(saved[stream], stream);
  EXPECT_TRUE(made);
  EXPECT_EQ(taken, 0);
}

// The C library's own streams write without calling `write`, as the bare system call does here.
TEST_F(Interruption, AStrayWriteToAnyDescriptorChangesNothing) {
  constexpr std::string_view kText = "a warning that was meant for a log file\n";
  const std::vector<uint8_t> before = remote.copy(0, remote.bytes.size());
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    if (fd <= STDERR_FILENO) continue;
    EXPECT_EQ(write(fd, kText.data(), kText.size()), -1) << std::filesystem::read_symlink(entry);
    syscall(SYS_write, fd, kText.data(), kText.size());
  }
  EXPECT_TRUE(std::ranges::equal(remote.bytes, before));
  ExpectEachNewRegionToGetItsOwnKey();
  const rdma_cm_id* id = CauseCmEvent();
  EXPECT_EQ(TakeCmEvent(channel), id);
}

}  // namespace
}  // namespace verbsd::api
