#include <fcntl.h>

#include <csignal>
#include <map>
#include <numeric>
#include <random>

#include <gtest/gtest.h>

#include "datapath/memory/client_memory.h"
#include "datapath/net/neighbour_cache.h"
#include "datapath/os/timer_wheel.h"
#include "datapath/queues/event_pipe.h"
#include "datapath/worker/idle_policy.h"
#include "protocol/verbs/limits.h"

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

using Step = IdlePolicy::Step;

// Counts the spins of a worker whose work comes `gap` after it goes idle.
int SpinsIn1000Idles(const IdlePolicy::Options& options, Duration gap) {
  IdlePolicy policy(options);
  int spins = 0;
  for (Time now{}; now < Time(1000 * gap); now += gap) {
    if (policy.OnIdle(now) == Step::kSpin) {
      ++spins;
      policy.OnIdle(now + gap);
    }
    policy.OnWork();
  }
  return spins;
}

TEST(IdlePolicy, OnlyAdaptiveLearnsWhetherSpinningPays) {
  EXPECT_EQ(SpinsIn1000Idles({.may_sleep = false}, 1ms), 1000);
  EXPECT_EQ(SpinsIn1000Idles({.may_spin = false}, 1us), 0);
  EXPECT_EQ(SpinsIn1000Idles({}, 1us), 1000);
  EXPECT_LT(SpinsIn1000Idles({}, 1ms), 10);
}

// Counts the first idle step of a worker after each burst. The application posts `in_a_nap` WRs
// while the worker naps, and one while it sleeps. If `in_a_nap` is 0, it awaits a response first.
std::map<Step, int> StepsAfterPosts(bool same_core, uint32_t in_a_nap) {
  IdlePolicy policy({});
  policy.OnDoorbell(same_core);
  std::map<Step, int> steps;
  uint32_t fresh = 1;
  for (Time now{}; now < Time(1s); now += 1ms) {
    policy.OnRequests(fresh, fresh);
    policy.OnWork();
    Step step = policy.OnIdle(now);
    ++steps[step];
    if (step == Step::kSpin && same_core) step = policy.OnIdle(now + (in_a_nap ? 500us : 50us));
    if (step != Step::kSpin) policy.OnWaking(step, in_a_nap != 0);
    fresh = step == Step::kNap ? std::max(in_a_nap, 1U) : 1;
  }
  return steps;
}

TEST(IdlePolicy, NapsOnlyWhereThatGathersRequests) {
  EXPECT_GT(StepsAfterPosts(true, 50)[Step::kNap], 990);
  EXPECT_LT(StepsAfterPosts(true, 1)[Step::kNap], 15);
  EXPECT_EQ(StepsAfterPosts(true, 0)[Step::kNap], 0);
  EXPECT_EQ(StepsAfterPosts(false, 50)[Step::kNap], 0);
}

TEST(IdlePolicy, SpinsForTheAnswerToALoneRequestAndNowAndThenChecksThatItIsAlone) {
  auto steps = StepsAfterPosts(true, 0);
  EXPECT_GT(steps[Step::kSpin], 950);
  EXPECT_GT(steps[Step::kSleep], 5);
}

class EventPipeTest : public testing::Test {
 protected:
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
  EventPipe pipe{sizeof(uint64_t), *timers};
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

TEST_F(EventPipeTest, StartsSmallAndGrowsToHoldAnEventForEveryQp) {
  EXPECT_EQ(fcntl(reader.get(), F_GETPIPE_SZ), 2 * getpagesize());
  for (uint64_t qp = 0; qp < verbs::kMaxQps; ++qp) Post(qp);
  EXPECT_EQ(timers->NextExpiry(), kNever) << "nothing is in the backlog";
}

TEST_F(EventPipeTest, RecordsThatFindItFullComeLaterUnlessTheyAreWithdrawn) {
  std::vector<uint64_t> expected(Fill());
  for (int i = 0; i < 1000; ++i) {
    for (const uint64_t object : {1, 2, 3}) Post(object);
    expected.insert(expected.end(), {1, 3});
  }
  EXPECT_EQ(pipe.Withdraw(2), 1000);
  EXPECT_TRUE(ReadAll() == expected);
  reader = {};
  (void)std::signal(SIGPIPE, SIG_IGN);
  EXPECT_FALSE(pipe.Post(AsBytes(uint64_t{1})));
}

TEST(NeighbourCache, QueuesNoMoreThanItsLimitUntilANeighbourIsResolved) {
  const auto host = [](uint8_t number) { return wire::IpAddress::FromV4({192, 0, 2, number}); };
  rte_mbuf* frame = nullptr;  // The cache never dereferences a frame.
  EventLoop loop;
  std::vector<wire::IpAddress> requested;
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
class Memory : public testing::Test {
 protected:
  static constexpr size_t kPage = 4096;

  Memory() {
    munmap(pages + 3 * kPage, kPage);
    std::iota(data.begin(), data.end(), 1);
  }
  ~Memory() override { munmap(pages, 3 * kPage); }

  verbs::Location At(size_t offset) const {
    return {reinterpret_cast<uint64_t>(pages) + offset, shared};
  }

  DeviceCounters counters;
  std::unique_ptr<Staging> staging = std::make_unique<Staging>();
  ClientMemory memory{UniqueFd(open("/proc/self/mem", O_RDWR)), *staging, counters};
  std::array<uint8_t, 1024> data{};
  verbs::SharedPages shared;
  uint8_t* pages = static_cast<uint8_t*>(
      mmap(nullptr, 4 * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

TEST_F(Memory, JoinsAdjacentWritesIntoOneCall) {
  for (uint32_t i = 0; i < 12; ++i) memory.Write(At(i * data.size()), data, i, i % 3 == 2);
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(counters[DeviceCounter::kMemoryCalls], 1);
  for (size_t i = 0; i < 3 * kPage; ++i) ASSERT_EQ(pages[i], data[i % data.size()]);
}

TEST_F(Memory, AFaultNamesTheFirstWriteNotPlacedAndStopsTheRest) {
  for (uint32_t i = 10; i < 14; ++i) memory.Write(At(i * data.size()), data, i, false);
  memory.Write(At(0), data, 99, false);
  EXPECT_EQ(memory.Flush().failed_tag, 12);
  EXPECT_EQ(pages[0], 0);
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_TRUE(memory.Read(At(3 * kPage), 1).empty());
  EXPECT_EQ(memory.Update(At(3 * kPage), {}), std::nullopt);
}

TEST_F(Memory, ReadsAPageOfShortRequestsAtOnceUntilItCouldBeStale) {
  const auto read = [&](size_t offset) { return memory.ReadPosted(At(offset), 1).front(); };
  std::ranges::copy(data, pages);
  for (size_t i = 0; i < data.size(); i += 64) EXPECT_EQ(read(i), data[i]);
  EXPECT_EQ(counters[DeviceCounter::kMemoryCalls], 2);

  pages[7] = 70;
  EXPECT_EQ(memory.Read(At(7), 1).front(), 70);
  memory.ForgetReadAhead();
  EXPECT_EQ(read(7), 70);
  EXPECT_EQ(read(8), data[8]);
  memory.Write(At(8), Bytes(data).first(1), 0, false);
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(read(8), data[0]);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(memory.ReadPosted(At(3 * kPage), 1).empty());
}

TEST_F(Memory, APageReadAheadIsNotGivenToAnotherClient) {
  std::ranges::copy(data, pages);
  for (size_t i = 0; i < 2; ++i) EXPECT_EQ(memory.ReadPosted(At(i), 1).front(), data[i]);
  ClientMemory gone(UniqueFd(open("/dev/null", O_RDWR)), *staging, counters);
  EXPECT_TRUE(gone.ReadPosted(At(2), 1).empty());
}

TEST_F(Memory, AnOverlappingCopyKeepsItsFinalWord) {
  std::ranges::copy(data, pages);
  CopyFinalWordLast(pages + 8, {pages, 64});
  EXPECT_TRUE(std::ranges::equal(Bytes(pages + 8, 64), Bytes(data).first(64)));
}

TEST_F(Memory, SplitsAnAccessAtTheEdgesOfSharedPages) {
  std::vector<uint8_t> daemons_view(kPage);
  shared = {At(kPage).address, daemons_view};
  memory.Write(At(kPage - 24), data, 0, true);
  memory.Write(At(2 * kPage - 24), data, 0, true);
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(pages[kPage - 1], data[23]);
  EXPECT_EQ(pages[kPage], 0);
  EXPECT_EQ(daemons_view.front(), data[24]);
  EXPECT_EQ(daemons_view.back(), data[23]);
  EXPECT_EQ(pages[2 * kPage], data[24]);
  EXPECT_EQ(memory.Read(At(kPage - 24), 100).size(), 24);
  EXPECT_EQ(memory.Read(At(kPage), 100).data(), daemons_view.data());
}

}  // namespace
}  // namespace verbsd::datapath
