#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <thread>

#include "tests/harness/api/fixture.h"

// Memory regions (MRs), memory windows, and what fork does to them.
namespace verbsd::api {
namespace {

class Memory : public Verbs {
 protected:
  ibv_wc_status WriteTo(uint64_t address, uint32_t rkey, size_t size = 8) const {
    return Do(Rdma(IBV_WR_RDMA_WRITE, address, rkey), {local.sge(0, size)});
  }

  ibv_wc_status BindOn(const Endpoint& end, ibv_mw* window, uint32_t key) const {
    ibv_send_wr wr{.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED};
    wr.bind_mw = {window, key, {remote.mr, remote.address(), 64, IBV_ACCESS_REMOTE_WRITE}};
    EXPECT_EQ(Post(end, wr, {}), 0);
    return NextCompletion(end.cq).status;
  }

  static bool IsSharedMapping(const uint8_t* byte) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      if (reinterpret_cast<uint64_t>(byte) <
          std::stoull(line.substr(line.find('-') + 1), nullptr, 16)) {
        return line.find(" rw-s ") != std::string::npos;
      }
    }
    return false;
  }

  // Counts all of those files' bytes, mapped or not. Following /proc/self/map_files needs root.
  static size_t BytesInFilesMappedAt(std::span<uint8_t> range) {
    size_t total = 0;
    for (const auto& mapping : std::filesystem::directory_iterator("/proc/self/map_files")) {
      const auto* start =
          reinterpret_cast<uint8_t*>(std::stoull(mapping.path().filename(), nullptr, 16));
      if (start < range.data() || start > &range.back()) continue;
      struct stat file {};
      EXPECT_EQ(stat(mapping.path().c_str(), &file), 0);
      total += 512 * file.st_blocks;
    }
    return total;
  }
};

TEST_F(Memory, RegistrationChecksTheRangeAndTheFlags) {
  const std::span<uint8_t> pages = Map(3 * kPage);
  mprotect(&pages[kPage], kPage, PROT_READ);
  mprotect(&pages[2 * kPage], kPage, PROT_NONE);
  const auto error = [&](void* start, size_t size, int access) {
    return ibv_reg_mr(pd, start, size, access) == nullptr ? errno : 0;
  };
  EXPECT_EQ(error(pages.data(), 2 * kPage, IBV_ACCESS_REMOTE_READ), 0);
  EXPECT_EQ(error(pages.data(), kPage + 1, IBV_ACCESS_LOCAL_WRITE), EFAULT);
  EXPECT_EQ(error(pages.data(), 2 * kPage + 1, 0), EFAULT);
  EXPECT_EQ(error(nullptr, kPage, 0), EFAULT);
  EXPECT_EQ(error(pages.data(), 0, 0), EINVAL);
  EXPECT_EQ(error(pages.data(), SIZE_MAX, 0), EINVAL);
  EXPECT_EQ(error(pages.data(), kPage, IBV_ACCESS_REMOTE_WRITE), EINVAL);
  EXPECT_EQ(error(pages.data(), kPage, kEveryAccess | IBV_ACCESS_RELAXED_ORDERING), 0);
}

TEST_F(Memory, ARegionCanHaveItsOwnAddresses) {
  Connect();
  const ibv_mr* mr = ibv_reg_mr_iova(pd, remote.bytes.data(), 1000, 0x10040, kEveryAccess);
  EXPECT_EQ(WriteTo(0x10040 + 100, mr->rkey), IBV_WC_SUCCESS);
  EXPECT_EQ(remote.copy(100, 8), local.copy(0, 8));
  EXPECT_EQ(WriteTo(remote.address(), mr->rkey), denied());
}

TEST_F(Memory, AStaleKeyIsRefused) {
  Connect();
  const uint32_t stale = remote.mr->rkey;
  ASSERT_EQ(ibv_dereg_mr(remote.mr), 0);
  EXPECT_NE(ibv_reg_mr(pd, remote.bytes.data(), remote.bytes.size(), kEveryAccess)->rkey, stale);
  EXPECT_EQ(WriteTo(remote.address(), stale), denied());
}

TEST_F(Memory, AnImplicitRegionFollowsMappingsAsTheyComeAndGo) {
  Connect();
  const ibv_mr* everything = ibv_reg_mr(pd, nullptr, SIZE_MAX, kEveryAccess | IBV_ACCESS_ON_DEMAND);
  ASSERT_NE(everything, nullptr);
  const std::span<uint8_t> later = Map(kPage);
  EXPECT_EQ(WriteTo(reinterpret_cast<uint64_t>(later.data()), everything->rkey, kPage),
            IBV_WC_SUCCESS);
  EXPECT_TRUE(std::ranges::equal(later, local.copy(0, kPage)));
  munmap(later.data(), kPage);
  EXPECT_EQ(WriteTo(reinterpret_cast<uint64_t>(later.data()), everything->rkey), denied());
}

TEST_F(Memory, AnOnDemandRegionObeysEachPagesProtectionAsItChanges) {
  const std::span<uint8_t> pages = Map(2 * kPage);
  const Buffer paged{
      pages, ibv_reg_mr(pd, pages.data(), pages.size(), kEveryAccess | IBV_ACCESS_ON_DEMAND)};
  const std::vector<uint8_t> before = paged.copy(kPage, kPage);
  // Each access reaches from the first page into the second.
  const auto try_to = [&](ibv_wr_opcode opcode) {
    Connect();
    const size_t size = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 16;
    return Do(Rdma(opcode, paged.address(kPage + 8 - size), paged.mr->rkey),
              {local.sge(0, size)}) == IBV_WC_SUCCESS;
  };

  ASSERT_EQ(mprotect(&pages[kPage], kPage, PROT_NONE), 0);
  EXPECT_FALSE(try_to(IBV_WR_RDMA_READ));
  EXPECT_NE(local.copy(8, 8), std::vector(before.begin(), before.begin() + 8));
  Connect();
  EXPECT_NE(Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), {paged.sge(kPage, 8)}),
            IBV_WC_SUCCESS);

  ASSERT_EQ(mprotect(&pages[kPage], kPage, PROT_READ), 0);
  EXPECT_FALSE(try_to(IBV_WR_RDMA_WRITE));
  EXPECT_FALSE(try_to(IBV_WR_ATOMIC_FETCH_AND_ADD));
  EXPECT_TRUE(try_to(IBV_WR_RDMA_READ));
  EXPECT_NE(Do(Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey), {paged.sge(kPage, 8)}),
            IBV_WC_SUCCESS);
  EXPECT_EQ(paged.copy(kPage, kPage), before);

  ASSERT_EQ(mprotect(&pages[kPage], kPage, PROT_READ | PROT_WRITE), 0);
  EXPECT_TRUE(try_to(IBV_WR_ATOMIC_FETCH_AND_ADD));
  EXPECT_TRUE(try_to(IBV_WR_RDMA_WRITE));
  EXPECT_EQ(paged.copy(kPage - 8, 16), local.copy(0, 16));
}

TEST_F(Memory, AType2WindowServesOneQpAndOneBinding) {
  ibv_mw* window = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
  const uint32_t key = ibv_inc_rkey(window->rkey);
  Connect();
  const Endpoint owner = b;
  ASSERT_EQ(BindOn(owner, window, key), IBV_WC_SUCCESS);
  EXPECT_EQ(WriteTo(remote.address(), key), IBV_WC_SUCCESS);
  EXPECT_EQ(ibv_dereg_mr(remote.mr), EBUSY);
  Connect();
  EXPECT_EQ(WriteTo(remote.address(), key), denied());
  EXPECT_EQ(BindOn(owner, window, ibv_inc_rkey(key)), IBV_WC_MW_BIND_ERR);
}

TEST_F(Memory, SendWithInvalidateClosesAWindow) {
  ibv_mw* window = ibv_alloc_mw(pd, IBV_MW_TYPE_2);
  const uint32_t key = ibv_inc_rkey(window->rkey);
  Connect();
  ASSERT_EQ(BindOn(b, window, key), IBV_WC_SUCCESS);
  PostReceive(b, {});
  ibv_send_wr wr{.opcode = IBV_WR_SEND_WITH_INV};
  wr.invalidate_rkey = key;
  ASSERT_EQ(Do(wr, {}), IBV_WC_SUCCESS);
  const ibv_wc received = NextCompletion(b.cq);
  EXPECT_EQ(received.wc_flags, IBV_WC_WITH_INV);
  EXPECT_EQ(received.invalidated_rkey, key);
  EXPECT_EQ(WriteTo(remote.address(), key), denied());
}

TEST_F(Memory, PagesAreSharedOnlyOnRequestAndOnlyWhileRegistered) {
  EXPECT_EQ(IsSharedMapping(&remote.bytes[kPage]), SharesPages());
  EXPECT_FALSE(IsSharedMapping(remote.bytes.data())) << "a partial page";
  std::array<uint8_t, 4 * kPage> stack{};
  ASSERT_NE(ibv_reg_mr(pd, stack.data(), stack.size(), kEveryAccess), nullptr);
  EXPECT_FALSE(IsSharedMapping(&stack[2 * kPage]));

  const std::vector<uint8_t> contents = remote.copy(0, remote.bytes.size());
  ASSERT_EQ(ibv_dereg_mr(remote.mr), 0);
  EXPECT_FALSE(IsSharedMapping(&remote.bytes[kPage]));
  EXPECT_TRUE(std::ranges::equal(remote.bytes, contents));
  ASSERT_NE(ibv_reg_mr(pd, remote.bytes.data(), remote.bytes.size(), kEveryAccess), nullptr);
  EXPECT_EQ(IsSharedMapping(&remote.bytes[kPage]), SharesPages());
}

TEST_F(Memory, OverlappingRegionsSeeTheSameBytesAndOutliveEachOther) {
  Connect();
  const ibv_mr* second = ibv_reg_mr(pd, remote.bytes.data(), 8 * kPage, kEveryAccess);
  EXPECT_EQ(WriteTo(remote.address(kPage), second->rkey, 2 * kPage), IBV_WC_SUCCESS);
  EXPECT_EQ(WriteTo(remote.address(3 * kPage), remote.mr->rkey, 2 * kPage), IBV_WC_SUCCESS);
  ASSERT_EQ(ibv_dereg_mr(remote.mr), 0);
  EXPECT_EQ(WriteTo(remote.address(5 * kPage), second->rkey, 2 * kPage), IBV_WC_SUCCESS);
  for (const size_t page : {1, 3, 5})
    EXPECT_EQ(remote.copy(page * kPage, 2 * kPage), local.copy(0, 2 * kPage));
}

// One thread stores to each page in turn, and another has the kernel do so.
TEST_F(Memory, RegistrationLosesNoWriteOfAnotherThread) {
  constexpr size_t kPages = 256, kWords = kPage / sizeof(uint64_t);
  const std::span<uint8_t> bytes = Map(kPages * kPage);
  std::ranges::fill(bytes, 0);
  auto* const words = reinterpret_cast<volatile uint64_t*>(bytes.data());
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const auto count_up = [&](const std::stop_token& stop, size_t word) {
    for (uint64_t round = 1; !stop.stop_requested(); ++round) {
      for (volatile uint64_t* at = words + word; at < words + kPages * kWords; at += kWords) {
        ASSERT_EQ(*at, round - 1);
        if (word == 0) {
          *at = round;
        } else {
          ASSERT_EQ(write(ends[1], &round, sizeof round), sizeof round);
          ASSERT_EQ(read(ends[0], const_cast<uint64_t*>(at), sizeof round), sizeof round);
        }
      }
    }
  };
  const std::jthread storing(count_up, 0), reading(count_up, 1);
  for (int i = 0; i < 30; ++i) {
    ibv_mr* mr = ibv_reg_mr(pd, bytes.data(), bytes.size(), kEveryAccess);
    EXPECT_EQ(IsSharedMapping(&bytes[kPage]), SharesPages());
    ASSERT_EQ(ibv_dereg_mr(mr), 0);
  }
}

TEST_F(Memory, RegionsThatSlideOverABufferLeaveNoPagesBehind) {
  const std::span<uint8_t> buffer = Map(256 * kPage);
  const std::vector<uint8_t> contents(buffer.begin(), buffer.end());
  for (size_t page = 0; page < 100; ++page) {
    ASSERT_EQ(ibv_dereg_mr(ibv_reg_mr(pd, &buffer[page * kPage], 128 * kPage, kEveryAccess)), 0);
  }
  EXPECT_TRUE(std::ranges::equal(buffer, contents));
  EXPECT_EQ(BytesInFilesMappedAt(buffer), 0);
}

TEST_F(Memory, DeregistrationLeavesAloneWhatWasMappedThereSince) {
  uint8_t* page = remote.bytes.data() - 64 + kPage;
  ASSERT_EQ(
      mmap(page, kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0),
      page);
  std::fill_n(page, kPage, 7);
  ASSERT_EQ(ibv_dereg_mr(remote.mr), 0);
  EXPECT_EQ(std::count(page, page + kPage, 7), kPage);
}

TEST_F(Memory, NothingIsWrittenOnceTheDeviceIsClosed) {
  for (int round = 0; round < 20; ++round) {
    Connect();
    for (int i = 0; i < 64; ++i) {
      Post(a, Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey),
           {local.sge(0, local.bytes.size())});
    }
    ASSERT_EQ(ibv_close_device(context), 0);
    std::ranges::fill(remote.bytes, 0);
    usleep(2000);
    EXPECT_EQ(std::ranges::count(remote.bytes, 0), remote.bytes.size());
    SetUp();
  }
}

TEST_F(Memory, AChildKeepsItsSnapshotWhileTrafficGoesOn) {
  Connect();
  const std::vector<uint8_t> snapshot = remote.copy(0, remote.bytes.size());
  std::array<int, 2> go{};
  ASSERT_EQ(pipe(go.data()), 0);
  const pid_t child = fork();
  const auto has_snapshot = [&] { return std::ranges::equal(remote.bytes, snapshot); };
  if (child == 0) _exit(IsReadable(go[0], 20'000) && has_snapshot() ? 0 : 1);

  EXPECT_EQ(WriteTo(remote.address(), remote.mr->rkey, remote.bytes.size()), IBV_WC_SUCCESS);
  EXPECT_TRUE(std::ranges::equal(remote.bytes, local.bytes));
  ASSERT_EQ(write(go[1], "", 1), 1);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(Memory, AChildThatSkipsTheForkHandlersGetsASnapshotToo) {
  const std::vector<std::function<long()>> ways{
      _Fork, [] { return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); }};
  for (const auto& make_child : ways) {
    const Buffer buffer = NewBuffer(4 * kPage);
    const std::vector<uint8_t> before = buffer.copy(0, 4 * kPage);
    if (make_child() == 0) {
      std::ranges::fill(buffer.bytes, 0);
      _exit(0);
    }
    ASSERT_GT(wait(nullptr), 0);
    EXPECT_EQ(buffer.copy(0, 4 * kPage), before);
  }
}

TEST_F(Memory, ARegisteredMappingCanGrowAndBeDiscardedLikeAnyOther) {
  const std::span<uint8_t> pages = Map(4 * kPage);
  const std::vector<uint8_t> contents(pages.begin(), pages.end());
  ASSERT_NE(ibv_reg_mr(pd, pages.data(), pages.size(), kEveryAccess), nullptr);
  auto* grown = static_cast<uint8_t*>(mremap(pages.data(), 4 * kPage, 8 * kPage, MREMAP_MAYMOVE));
  ASSERT_NE(grown, MAP_FAILED);
  EXPECT_TRUE(std::equal(contents.begin(), contents.end(), grown));
  EXPECT_EQ(std::count(grown + 4 * kPage, grown + 8 * kPage, 0), 4 * kPage);
  ASSERT_EQ(madvise(grown, 8 * kPage, MADV_DONTNEED), 0);
  EXPECT_EQ(std::count(grown, grown + 8 * kPage, 0), 8 * kPage);
}

TEST_F(Memory, AChildHasNoWayIntoItsParentButCanOpenTheDeviceItself) {
  Connect();
  EXPECT_EQ(StatusOfChild([&] {
              for (const auto& fd : std::filesystem::directory_iterator("/proc/self/fd")) {
                const std::string target = std::filesystem::read_symlink(fd);
                if (target == "/proc/" + std::to_string(getppid()) + "/mem") return 1;
                if (target.find("verbsd-rings") != std::string::npos) return 1;
              }
              if (Post(a, {.opcode = IBV_WR_SEND}, {}) != EIO) return 2;
              ibv_close_device(context);
              SetUp();
              Connect();
              return WriteTo(remote.address(), remote.mr->rkey) == IBV_WC_SUCCESS &&
                             remote.copy(0, 8) == local.copy(0, 8)
                         ? 0
                         : 3;
            }),
            0);
  EXPECT_EQ(std::system("true"), 0);
  EXPECT_EQ(WriteTo(remote.address(), remote.mr->rkey), IBV_WC_SUCCESS);
}

TEST_F(Memory, AProgramThatClosesEveryDescriptorCanStillOpenTheDevice) {
  EXPECT_EQ(StatusOfChild([&] {
              closefrom(3);
              SetUp();
              Connect();
              return WriteTo(remote.address(), remote.mr->rkey);
            }),
            0);
}

}  // namespace
}  // namespace verbsd::api
