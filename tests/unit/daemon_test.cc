#include <fstream>

#include <gmock/gmock.h>

#include "daemon/control/capacity.h"
#include "daemon/net/gid_table.h"
#include "verbs_shim/abi/runtime_dir.h"

namespace verbsd {
namespace {

using testing::ElementsAre;
using wire::IpAddress;

TEST(GidTable, PutsIpv4FirstAndNeverMovesAnEntry) {
  const wire::MacAddress mac{0x02, 0x60, 0xb7, 0x25, 0xf1, 0x0c};
  const IpAddress one = IpAddress::FromV4({192, 0, 2, 1});
  const IpAddress two = IpAddress::FromV4({192, 0, 2, 2});
  const IpAddress six{{0xfd}};
  std::vector<IpAddress> table;
  const auto update = [&](std::vector<IpAddress> addresses) {
    daemon::UpdateGidTable(table, mac, std::move(addresses));
    return std::array{table[0].ToString(), table[1].ToString(), table[2].ToString(),
                      table[3].ToString()};
  };
  const char* first = "fe80::60:b7ff:fe25:f10c";
  EXPECT_THAT(update({six, wire::LinkLocalAddress(mac), one}),
              ElementsAre(first, "192.0.2.1", "fd00::", "::"));
  EXPECT_THAT(update({six}), ElementsAre(first, "::", "fd00::", "::"));
  EXPECT_THAT(update({two, one, six}), ElementsAre(first, "192.0.2.2", "fd00::", "192.0.2.1"));
}

TEST(Capacity, IsTheLowestLimitOfTheCgroupAndItsAncestors) {
  const std::filesystem::path root = testing::TempDir() + "capacity-" + std::to_string(getpid());
  const auto memory_after = [&](const char* file, const char* text) {
    std::filesystem::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
    return daemon::MeasureCapacity(root).memory;
  };
  const uint64_t machine = memory_after("proc/self/cgroup", "4:memory:/old\n0::/slice/unit\n");
  EXPECT_EQ(memory_after("sys/fs/cgroup/slice/unit/memory.max", "max\n"), machine);
  EXPECT_EQ(memory_after("sys/fs/cgroup/other/memory.max", "1000\n"), machine);
  EXPECT_EQ(memory_after("sys/fs/cgroup/slice/memory.max", "9000\n"), 9000);
  EXPECT_EQ(memory_after("sys/fs/cgroup/slice/unit/memory.high", "8000\n"), 8000);
  EXPECT_EQ(memory_after("sys/fs/cgroup/memory/old/memory.limit_in_bytes", "7000\n"), 7000);
  std::filesystem::remove_all(root);
}

TEST(Capacity, ChangesNoLimitThatTheSettingsGive) {
  constexpr auto kRings = static_cast<size_t>(config::Resource::kRingMemory);
  config::Settings settings;
  settings.limits.per_user[kRings] = 5000;
  EXPECT_EQ(daemon::ResolveLimits(settings, {.memory = 800}).per_user[kRings], 5000);
  EXPECT_EQ(daemon::ResolveLimits(settings, {.memory = 800}).overall[kRings], 5000);
  EXPECT_EQ(daemon::ResolveLimits(settings, {.memory = 80000}).overall[kRings], 20000);
}

TEST(Visibility, MatchesWholeNames) {
  EXPECT_TRUE(abi::IsVisible("", "roce_lo"));
  EXPECT_TRUE(abi::IsVisible("roce_eth1,roce_lo", "roce_lo"));
  EXPECT_FALSE(abi::IsVisible("roce_eth10,roce_lo", "roce_eth1"));
}

}  // namespace
}  // namespace verbsd
