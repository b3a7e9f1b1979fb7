#include "datapath/memory/page_filters.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <random>

#include <gtest/gtest.h>

namespace verbsd::datapath {
namespace {

TEST(RevokedPages, AgreesWithABitmapOfEveryAddress) {
  constexpr uint64_t kAddresses = 64;
  std::mt19937 random(1);
  const auto any_range = [&] {
    const uint64_t begin = random() % kAddresses;
    return abi::PageRange{begin, std::min(begin + 1 + random() % 8, kAddresses)};
  };
  for (int round = 0; round < 200; ++round) {
    RevokedPages pages;
    std::vector<bool> revoked(kAddresses);
    for (int step = 0; step < 6; ++step) {
      const abi::PageRange taken = any_range(), restored = any_range();
      pages.Revoke(taken);
      pages.Restore(restored);
      for (uint64_t at = taken.begin; at < taken.end; ++at) {
        if (at < restored.begin || at >= restored.end) revoked[at] = true;
      }
      const abi::PageRange access = any_range();
      const auto first = revoked.begin() + static_cast<int>(access.begin);
      ASSERT_EQ(pages.Permitted(access.begin, access.size(), true),
                std::find(first, first + static_cast<int>(access.size()), true) - first);
    }
  }
}

// A memfd copy of /proc/self/maps refuses PROCMAP_QUERY, as a kernel before 6.11 does.
TEST(PageProtection, GivesTheSameAnswersWithAndWithoutProcmapQuery) {
  const size_t page = getpagesize();
  auto* const pages = static_cast<uint8_t*>(
      mmap(nullptr, 6 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
  mprotect(pages + page, page, PROT_READ);
  mprotect(pages + 2 * page, page, PROT_NONE);
  munmap(pages + 4 * page, page);
  UniqueFd real(open("/proc/self/maps", O_RDONLY)), copy(memfd_create("maps", 0));
  std::array<char, 4096> text{};
  for (ssize_t size = 0; (size = read(real.get(), text.data(), text.size())) > 0;) {
    ASSERT_EQ(write(copy.get(), text.data(), size), size);
  }

  const auto start = reinterpret_cast<uint64_t>(pages);
  for (UniqueFd* map : {&real, &copy}) {
    const PageProtection protection(std::move(*map));
    EXPECT_EQ(protection.Permitted(start + 8, 3 * page, true), page - 8);
    EXPECT_EQ(protection.Permitted(start + 8, 3 * page, false), 2 * page - 8);
    EXPECT_EQ(protection.Permitted(start + 8, 8, true), 8);
    EXPECT_EQ(protection.Permitted(start + 2 * page, 8, false), 0);
    EXPECT_EQ(protection.Permitted(start + 3 * page, 3 * page, true), page);
  }
}

}  // namespace
}  // namespace verbsd::datapath
