#include "datapath/os/carriers.h"

#include <unistd.h>

#include <future>
#include <set>
#include <thread>

#include <gtest/gtest.h>

#include "datapath/memory/word_reservation.h"

namespace verbsd::datapath {
namespace {

// A call that sleeps until the test ends it.
struct SleepingCall {
  void End() {
    release.set_value();
    while (call->is_running()) std::this_thread::yield();
  }

  std::promise<void> release;
  std::shared_ptr<BlockingCall> call =
      MakeBlockingCall([released = release.get_future()] { released.wait(); });
};

TEST(Carriers, ALoopMakesItsOwnCallsAndGoesOnWithoutThoseThatStall) {
  std::array<SleepingCall, 3> sleeping;
  std::set<pid_t> threads;
  Carriers carriers;
  const auto loop = [&] {
    for (const SleepingCall& next : sleeping) {
      pid_t caller = 0;
      EXPECT_TRUE(carriers.Call(MakeBlockingCall([&] { caller = gettid(); })));
      EXPECT_EQ(caller, gettid());
      EXPECT_FALSE(carriers.Call(next.call));
    }
  };
  carriers.Start(loop, [&] { threads.insert(gettid()); });
  carriers.Join();
  EXPECT_EQ(threads.size(), 1 + sleeping.size());
  for (SleepingCall& next : sleeping) next.End();
}

TEST(Carriers, ACallThatComputesWithoutEndStallsToo) {
  const auto stop = std::make_shared<std::atomic<bool>>();
  const auto spin = MakeBlockingCall([stop] {
    while (!*stop) {
    }
  });
  Carriers carriers;
  carriers.Start([&] { EXPECT_FALSE(carriers.Call(spin)); }, [] {});
  carriers.Join();
  *stop = true;
}

TEST(Carriers, AnotherThreadDoesNotWaitForACallThatStalls) {
  Carriers carriers;
  SleepingCall sleeping;
  EXPECT_FALSE(carriers.Call(sleeping.call));
  EXPECT_TRUE(carriers.Call(MakeBlockingCall([] {})));
  sleeping.End();
}

TEST(WordReservation, ALateStoreHoldsUpOnlyItsUsersAtomicsOnItsValueUntilItEnds) {
  Carriers carriers;
  SleepingCall store;
  ASSERT_FALSE(carriers.Call(store.call));
  WordReservation(0x1008).AddLateStore(1, 77, store.call);
  EXPECT_TRUE(WordReservation(0x5008).MayAwaitLateStore(1, 77));
  EXPECT_FALSE(WordReservation(0x5010).MayAwaitLateStore(1, 77));
  EXPECT_FALSE(WordReservation(0x5008).MayAwaitLateStore(1, 78));
  EXPECT_FALSE(WordReservation(0x5008).MayAwaitLateStore(2, 77));
  store.End();
  EXPECT_FALSE(WordReservation(0x5008).MayAwaitLateStore(1, 77));
}

}  // namespace
}  // namespace verbsd::datapath
