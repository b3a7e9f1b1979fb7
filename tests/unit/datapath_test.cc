#include <fcntl.h>
#include <sys/ioctl.h>

#include <csignal>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "datapath/net/neighbour_cache.h"
#include "datapath/os/timer_wheel.h"
#include "datapath/queues/event_pipe.h"
#include "protocol/verbs/limits.h"
#include "tests/harness/splice.h"

namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

struct RecordingTimer : Timer {
  void OnExpiry(Time now) override { fired.push_back(now); }
  Time due{};
  std::vector<Time> fired;
};

TEST(TimerWheel, FiresEachTimerOnceAndOnTimeWhenAdvancedToNextExpiry) {
  std::mt19937_64 random(1);
  const auto wheel = std::make_unique<TimerWheel>();
  const Time start(1000h);
  wheel->Advance(start);
  std::vector<RecordingTimer> timers(2000);
  for (RecordingTimer& timer : timers) {
    timer.due = start + 1ns + Duration(random() % (uint64_t{1} << (random() % 42)));
    wheel->ArmBy(timer, timer.due + 1s);
    wheel->ArmBy(timer, timer.due);
    wheel->ArmBy(timer, timer.due + 1ms);
  }
  while (wheel->NextExpiry() != kNever) wheel->Advance(wheel->NextExpiry());
  for (const RecordingTimer& timer : timers) {
    ASSERT_EQ(timer.fired.size(), 1);
    EXPECT_GE(timer.fired[0], timer.due);
    EXPECT_LE(timer.fired[0], timer.due + TimerWheel::kTick);
  }
}

TEST(TimerWheel, ADistantTimerLetsTheWorkerSleep) {
  const auto wheel = std::make_unique<TimerWheel>();
  RecordingTimer distant;
  wheel->ArmBy(distant, Time(30s));
  int wakeups = 0;
  for (; distant.fired.empty(); ++wakeups) wheel->Advance(wheel->NextExpiry());
  EXPECT_LE(wakeups, 2);
}

TEST(TimerWheel, CatchesUpAfterALongGapAndForgetsADestroyedTimer) {
  const auto wheel = std::make_unique<TimerWheel>();
  RecordingTimer kept;
  wheel->ArmBy(kept, Time(5ms));
  wheel->ArmBy(*std::make_unique<RecordingTimer>(), Time(5ms));
  wheel->Advance(Time(1h));
  EXPECT_EQ(kept.fired.size(), 1);
}

class EventPipeTest : public testing::Test {
 protected:
  // Under an emulator, a call can be as slow as a stall.
  explicit EventPipeTest(Duration patience = 1min) : carriers([] {}, patience) {}

  void Post(uint64_t object) { ASSERT_TRUE(pipe.Post(AsBytes(object))); }

  // Reads until neither the pipe nor the backlog has more.
  std::vector<uint64_t> ReadAll() const {
    std::vector<uint64_t> objects;
    fcntl(reader.get(), F_SETFL, O_NONBLOCK);
    for (bool last = false; !last;) {
      last = timers->NextExpiry() == kNever;
      for (uint64_t next = 0; read(reader.get(), &next, sizeof next) > 0;) objects.push_back(next);
      if (!last) timers->Advance(timers->NextExpiry());
    }
    return objects;
  }

  // Fills the pipe with records of object 0, and returns how many fit.
  size_t Fill() {
    const std::vector<uint8_t> zeros((1 << 20) + 4096);
    fcntl(pipe.write_end(), F_SETPIPE_SZ, 1 << 20);
    timers->Advance(Now());
    return write(pipe.write_end(), zeros.data(), zeros.size()) / sizeof(uint64_t);
  }

  std::unique_ptr<TimerWheel> timers = std::make_unique<TimerWheel>();
  Carriers carriers;
  EventPipe pipe{sizeof(uint64_t), *timers, carriers};
  UniqueFd reader = pipe.TakeReadEnd();
};

TEST_F(EventPipeTest, WithdrawsOnlyOneObjectsRecordsAndKeepsTheOrder) {
  std::vector<uint64_t> posted(5000);
  std::iota(posted.begin(), posted.end(), 0);
  posted.push_back(700);
  for (const uint64_t object : posted) Post(object);
  EXPECT_EQ(pipe.Withdraw(700), std::erase(posted, 700));
  EXPECT_EQ(ReadAll(), posted);
}

// A withdrawal has to read whatever is in the pipe.
TEST_F(EventPipeTest, AWithdrawalLeavesTheNextOneLittleToRead) {
  std::vector<uint64_t> kept;
  for (uint64_t qp = 0; qp < 30000; ++qp) Post(qp);
  for (uint64_t qp = 0; qp < 30000; ++qp) {
    if (qp % 10 != 0) {
      kept.push_back(qp);
      continue;
    }
    ASSERT_EQ(pipe.Withdraw(qp), 1);
    timers->Advance(timers->NextExpiry() == kNever ? Now() : timers->NextExpiry());
    int unread = 0;
    ASSERT_EQ(ioctl(reader.get(), FIONREAD, &unread), 0);
    ASSERT_EQ(unread, PIPE_BUF);
  }
  EXPECT_TRUE(ReadAll() == kept);
}

TEST_F(EventPipeTest, StartsSmallAndGrowsToHoldAnEventForEveryQp) {
  EXPECT_EQ(fcntl(reader.get(), F_GETPIPE_SZ), 2 * getpagesize());
  for (uint64_t qp = 0; qp < verbs::kMaxQps; ++qp) {
    Post(qp);
    ASSERT_EQ(timers->NextExpiry(), kNever) << "nothing is in the backlog";
  }
}

class StalledEventPipe : public EventPipeTest {
 protected:
  StalledEventPipe() : EventPipeTest(StallDetector::kPatience) {}
};

TEST_F(StalledEventPipe, ARecordWhoseWriteStallsAndThenFindsItFullComesLater) {
  Fill();
  const Splice splice(reader.get());
  Post(1);
  splice.End();
  usleep(10'000);  // This gives the write time to fail.
  std::vector<uint64_t> objects = ReadAll();
  std::erase(objects, 0);
  EXPECT_EQ(objects, std::vector<uint64_t>{1});
}

TEST_F(EventPipeTest, RecordsThatFindItFullComeLaterUnlessTheyAreWithdrawn) {
  const size_t filling = Fill();
  std::vector<uint64_t> expected;
  for (int i = 0; i < 1000; ++i) {
    for (const uint64_t object : {1, 2, 3}) Post(object);
    expected.insert(expected.end(), {1, 3});
  }
  EXPECT_EQ(pipe.Withdraw(2), 1000);
  std::vector<uint64_t> objects = ReadAll();
  EXPECT_EQ(std::erase(objects, 0), filling);
  EXPECT_TRUE(objects == expected);
  reader = {};
  (void)std::signal(SIGPIPE, SIG_IGN);
  EXPECT_FALSE(pipe.Post(AsBytes(uint64_t{1})));
}

TEST(NeighbourCache, QueuesNoMoreThanItsLimitUntilANeighbourIsResolved) {
  const auto host = [](uint8_t number) {
    return AddressPair{.destination = wire::IpAddress::FromV4({192, 0, 2, number})};
  };
  rte_mbuf* frame = nullptr;  // The cache never dereferences a frame.
  EventLoop loop;
  std::vector<AddressPair> requested;
  NeighbourCache::Requests requests(loop, [&](const auto& each) { requested.push_back(each); });
  NeighbourCache cache(requests);
  EXPECT_TRUE(cache.TryQueue(host(1), frame, 2));
  EXPECT_TRUE(cache.TryQueue(host(1), frame, 2));
  EXPECT_FALSE(cache.TryQueue(host(2), frame, 2));
  loop.RunOnce();
  EXPECT_EQ(requested, (std::vector{host(1), host(2)}));
  EXPECT_EQ(cache.Update(host(1), std::nullopt).size(), 2);
  EXPECT_TRUE(cache.TryQueue(host(2), frame, 2));
  EXPECT_EQ(cache.Update(host(2), wire::MacAddress{}).size(), 1);
}

// The test's own memory, accessed through /proc/self/mem: three pages, and then an unmapped one.
}  // namespace
}  // namespace verbsd::datapath
