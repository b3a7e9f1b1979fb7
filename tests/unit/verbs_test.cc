#include <gmock/gmock.h>

#include "protocol/verbs/key_table.h"
#include "protocol/verbs/moderation.h"
#include "protocol/verbs/qp_attributes.h"
#include "tests/harness/sim/refusal.h"

namespace verbsd::verbs {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

class Keys : public testing::Test {
 protected:
  static constexpr MemoryKey kRegion{0x1100}, kOtherRegion{0x3300}, kWindow{0x2200};
  // The keys that binding the window gives it: the same index with other tags.
  static constexpr MemoryKey kBound{0x2201}, kRebound{0x2202};
  static constexpr Accessor kQp{.pd = 1, .qp = wire::QpNumber{10}},
      kOtherQp{.pd = 1, .qp = wire::QpNumber{11}};
  static constexpr WindowBinding kBinding{kWindow, kBound, kRegion, IBV_ACCESS_REMOTE_READ,
                                          1010,    20};

  Keys() {
    keys.AddRegion(kRegion, {1, IBV_ACCESS_MW_BIND | IBV_ACCESS_REMOTE_READ, 1000, 100, {5000}});
  }

  // Returns the address that a remote READ would access, or zero if it is refused.
  uint64_t Translate(MemoryKey key, uint64_t iova, uint64_t length, Accessor who = kQp) const {
    return keys.Remote(who, key, iova, length, IBV_ACCESS_REMOTE_READ).value_or(Location{}).address;
  }

  KeyTable keys;
};

TEST_F(Keys, ARegionIsReachedByItsIovaAndWithinItsBounds) {
  EXPECT_EQ(Translate(kRegion, 1000, 100), 5000);
  EXPECT_EQ(Translate(kRegion, 1099, 1), 5099);
  EXPECT_EQ(Translate(kRegion, 999, 1), 0);
  EXPECT_EQ(Translate(kRegion, 1099, 2), 0);
  EXPECT_EQ(Translate(kRegion, 1050, UINT64_MAX - 20), 0);
  EXPECT_EQ(Translate(kRegion, UINT64_MAX, 1010), 0);
}

TEST_F(Keys, TheTagThePdAndTheRightsMustAllMatch) {
  EXPECT_EQ(Translate(MemoryKey{0x1101}, 1000, 1), 0);
  EXPECT_EQ(Translate(kRegion, 1000, 1, {.pd = 2}), 0);
  EXPECT_FALSE(keys.Remote(kQp, kRegion, 1000, 1, IBV_ACCESS_REMOTE_WRITE));
}

TEST_F(Keys, RebindingAType1WindowInvalidatesItsOldKey) {
  keys.AddWindow(kWindow, 1, IBV_MW_TYPE_1);
  EXPECT_EQ(Translate(kWindow, 1010, 1), 0);
  ASSERT_FALSE(keys.Bind(kQp, kBinding));
  EXPECT_EQ(Translate(kBound, 1010, 20, kOtherQp), 5010);
  EXPECT_EQ(Translate(kBound, 1010, 21), 0);
  EXPECT_FALSE(keys.Local(1, kBound, 1010, 1, 0)) << "a window has no L_Key";
  EXPECT_TRUE(keys.Invalidate(kQp, kBound));
  EXPECT_EQ(sim::RefusalOf([&] { keys.RemoveRegion(kRegion); }, EBUSY),
            "a memory window is bound to the region");

  ASSERT_FALSE(keys.Bind(kQp, {kBound, kRebound}));
  EXPECT_EQ(Translate(kBound, 1010, 1), 0);
  EXPECT_NO_THROW(keys.RemoveRegion(kRegion));
}

TEST_F(Keys, AType2WindowBelongsToOneQpUntilItIsInvalidated) {
  keys.AddWindow(kWindow, 1, IBV_MW_TYPE_2);
  WindowBinding binding = kBinding;
  binding.access |= IBV_ACCESS_ZERO_BASED;
  ASSERT_FALSE(keys.Bind(kQp, binding));
  EXPECT_EQ(Translate(kBound, 5, 1), 5015);
  EXPECT_EQ(Translate(kBound, 5, 1, kOtherQp), 0);
  EXPECT_TRUE(keys.Bind(kQp, binding));
  EXPECT_TRUE(keys.Invalidate(kOtherQp, kBound));
  EXPECT_FALSE(keys.Invalidate(kQp, kBound));
  EXPECT_EQ(Translate(kBound, 5, 1), 0);
  EXPECT_FALSE(keys.Bind(kOtherQp, binding));
}

TEST_F(Keys, AType2WindowDoesNotServeALaterQpWithItsOwnersNumber) {
  keys.AddWindow(kWindow, 1, IBV_MW_TYPE_2);
  ASSERT_FALSE(keys.Bind(kQp, kBinding));
  EXPECT_TRUE(keys.Remote(kQp, kBound, 1010, 1, IBV_ACCESS_REMOTE_READ));
  keys.ForgetQp(kQp.qp);
  EXPECT_FALSE(keys.Remote(kQp, kBound, 1010, 1, IBV_ACCESS_REMOTE_READ));
  EXPECT_TRUE(keys.Invalidate({2, kOtherQp.qp}, kBound)) << "that QP is of another PD";
  EXPECT_FALSE(keys.Invalidate(kOtherQp, kBound));
}

TEST_F(Keys, AWindowCannotGiveMoreThanItsRegionAllows) {
  keys.AddWindow(kWindow, 1, IBV_MW_TYPE_1);
  keys.AddRegion(kOtherRegion, {1, IBV_ACCESS_LOCAL_WRITE, 1000, 100, {5000}});
  EXPECT_THAT(*keys.Bind(kQp, {kWindow, kBound, kRegion, 0, 1090, 11}), HasSubstr("within"));
  EXPECT_THAT(*keys.Bind(kQp, {kWindow, kBound, kRegion, IBV_ACCESS_REMOTE_WRITE, 1000, 1}),
              HasSubstr("LOCAL_WRITE"));
  EXPECT_THAT(*keys.Bind(kQp, {kWindow, kBound, kOtherRegion, 0, 1000, 1}), HasSubstr("MW_BIND"));
  EXPECT_THAT(*keys.Bind({.pd = 2}, kBinding), HasSubstr("PD"));
}

TEST(QpStates, OnlyTheTransitionsOfTheSpecificationExist) {
  // Each row is an old state and each column a new one: RESET, INIT, RTR, RTS, SQD, SQE, ERR.
  const std::array<std::string_view, 7> allowed{"xx....x", "xxx...x", "x..x..x", "x..xx.x",
                                                "x..xx.x", "x..x..x", "x.....x"};
  for (size_t from = 0; from < allowed.size(); ++from) {
    for (size_t to = 0; to < allowed.size(); ++to) {
      const std::string refusal = sim::RefusalOf([&] {
        CheckModification(wire::QpNumber{0x2a}, IBV_QPT_RC, static_cast<ibv_qp_state>(from),
                          {.qp_state = static_cast<ibv_qp_state>(to)}, IBV_QP_STATE);
      });
      EXPECT_EQ(refusal.find("not a transition") == std::string::npos, allowed[from][to] == 'x')
          << refusal;
    }
  }
}

TEST(QpStates, ARefusalNamesTheAttribute) {
  constexpr unsigned kInit = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  const auto check = [](ibv_qp_type type, unsigned mask, uint8_t port = 1) {
    return sim::RefusalOf([&] {
      CheckModification(wire::QpNumber{0x2a}, type, IBV_QPS_RESET,
                        {.qp_state = IBV_QPS_INIT, .port_num = port}, mask);
    });
  };
  EXPECT_EQ(check(IBV_QPT_RC, kInit | IBV_QP_ACCESS_FLAGS), "");
  EXPECT_EQ(check(IBV_QPT_UD, kInit | IBV_QP_QKEY), "");
  EXPECT_EQ(check(IBV_QPT_RC, kInit), "QP 0x2a: RESET to INIT needs IBV_QP_ACCESS_FLAGS");
  EXPECT_EQ(check(IBV_QPT_UC, kInit | IBV_QP_ACCESS_FLAGS | IBV_QP_QKEY),
            "QP 0x2a: RESET to INIT does not take IBV_QP_QKEY");
  EXPECT_EQ(check(IBV_QPT_UD, kInit | IBV_QP_QKEY, 2),
            "QP 0x2a: RESET to INIT: IBV_QP_PORT is out of range");
}

// Drives the policy with an application whose every event costs it `overhead`.
uint32_t SettledCount(Duration between_completions, Duration overhead, uint32_t most_outstanding) {
  AdaptiveModeration policy;
  Time now{};
  for (int event = 0; event < 5000; ++event) {
    const Moderation setting = policy.current();
    const uint32_t batch = std::min(setting.count, most_outstanding);
    now += overhead + batch * between_completions + (batch < setting.count ? setting.period : 0us);
    policy.OnEvent(now, batch);
  }
  return policy.current().count;
}

TEST(AdaptiveModeration, BatchesAStreamAndLeavesAPingPongAlone) {
  EXPECT_GE(SettledCount(1us, 20us, 1000), 16);
  EXPECT_EQ(SettledCount(1us, 20us, 1), 1);
}

}  // namespace
}  // namespace verbsd::verbs
