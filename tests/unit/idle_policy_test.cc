#include "datapath/worker/idle_policy.h"

#include <map>

#include <gtest/gtest.h>

namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;
using Step = IdlePolicy::Step;

// Counts the spins of a worker whose work comes `gap` after it goes idle.
int SpinsIn1000Idles(const IdlePolicy::Options& options, Duration gap) {
  IdlePolicy policy(options);
  int spins = 0;
  for (Time now{}; now < Time(1000 * gap); now += gap) {
    if (policy.OnIdle(now, false) == Step::kSpin) {
      ++spins;
      policy.OnIdle(now + gap, false);
    }
    policy.OnBurst(now + gap, true, {});
  }
  return spins;
}

TEST(IdlePolicy, OnlyAdaptiveLearnsWhetherSpinningPays) {
  EXPECT_EQ(SpinsIn1000Idles({.may_sleep = false}, 1ms), 1000);
  EXPECT_EQ(SpinsIn1000Idles({.may_spin = false}, 1us), 0);
  EXPECT_EQ(SpinsIn1000Idles({}, 1us), 1000);
  EXPECT_LT(SpinsIn1000Idles({}, 1ms), 10);
}

// Counts a worker's first idle step after each of 1000 posts by a program on its core. The program
// posts `in_a_nap` WRs while the worker naps, and one while it sleeps. If `in_a_nap` is 0, it
// awaits an answer first.
std::map<Step, int> StepsAfterPosts(uint32_t in_a_nap) {
  IdlePolicy policy({});
  std::map<Step, int> steps;
  Step step = Step::kSleep;
  for (Time now{}; now < Time(1s); now += 1ms) {
    const bool napped = step == Step::kNap;
    policy.OnBurst(now, true, {.preempted = !napped, .posted = napped ? in_a_nap : 1});
    step = policy.OnIdle(now, true);
    ++steps[step];
    if (in_a_nap != 0) continue;
    policy.OnBurst(now + 50us, true, {.arrivals = 1});
    EXPECT_EQ(policy.OnIdle(now + 50us, true), Step::kSleep);
  }
  return steps;
}

TEST(IdlePolicy, NapsOnlyWhereThatGathersRequests) {
  EXPECT_GT(StepsAfterPosts(50)[Step::kNap], 990);
  EXPECT_LT(StepsAfterPosts(1)[Step::kNap], 15);
  EXPECT_EQ(StepsAfterPosts(0)[Step::kNap], 0);
}

TEST(IdlePolicy, StaysForTheAnswerToALoneRequestAndNowAndThenChecksThatItIsAlone) {
  auto steps = StepsAfterPosts(0);
  EXPECT_GT(steps[Step::kSpin], 950);
  EXPECT_GT(steps[Step::kSleep], 5);
  EXPECT_EQ(StepsAfterPosts(1)[Step::kSpin], 0);
}

// Each answer comes before the next post, as for a lone request, but others are waiting.
TEST(IdlePolicy, NeverStaysOnTheCoreOfAProgramThatIsBehind) {
  IdlePolicy policy({});
  for (Time now{}; now < Time(100ms); now += 1ms) {
    policy.OnBurst(now, true, {.preempted = true, .behind = true, .posted = 1});
    ASSERT_EQ(policy.OnIdle(now, true), Step::kNap);
    policy.OnHandedBack();
    policy.OnBurst(now, true, {.posted = 1, .arrivals = 1});
  }
}

TEST(IdlePolicy, AProgramThatHandsTheCoreBackGetsNoNapUntilItHasNews) {
  IdlePolicy policy({});
  const Time now{};
  policy.OnBurst(now, true, {.preempted = true, .behind = true, .posted = 1});
  ASSERT_EQ(policy.OnIdle(now, true), Step::kNap);
  policy.OnHandedBack();
  policy.OnBurst(now, true, {.posted = 15});
  EXPECT_EQ(policy.OnIdle(now, true), Step::kSleep);
  policy.OnBurst(now, true, {.arrivals = 16});
  EXPECT_EQ(policy.OnIdle(now, true), Step::kNap);
}

TEST(IdlePolicy, ABusyWorkerGivesWayToCompletionsThatAreManyOrOld) {
  IdlePolicy policy({});
  policy.OnBurst(Time(0ms), true, {.arrivals = 1});
  EXPECT_FALSE(policy.MustGiveWay(Time(100us)));
  EXPECT_TRUE(policy.MustGiveWay(Time(2ms)));
  policy.OnServed();
  EXPECT_FALSE(policy.MustGiveWay(Time(2ms)));
  policy.OnBurst(Time(2ms), true, {.arrivals = 200});
  EXPECT_TRUE(policy.MustGiveWay(Time(2ms)));
}

}  // namespace
}  // namespace verbsd::datapath
