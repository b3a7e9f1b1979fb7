#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

#include <algorithm>
#include <thread>

#include "tests/harness/api/fixture.h"

// An MR's pages are unmapped while it is registered, as under a registration cache, and their
// addresses are reused. A kernel driver never touches the new memory.
namespace verbsd::api {
namespace {

using Pages = std::span<uint8_t>;

constexpr size_t kSize = 16 * kPage;
constexpr size_t kBlockSize = size_t{8} << 20;
constexpr int kReadWrite = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;
constexpr uint8_t kOld = 0x11, kSecret = 0xee;

// Returns libc's own function, which bypasses the shim as malloc's internal calls do.
template <typename Function>
Function* LibcFunction(Function& /*wrapped*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libc.so.6", RTLD_NOLOAD | RTLD_LAZY), name));
}

void MapBypassingShim(Pages pages) {
  static auto* const map = LibcFunction(mmap, "mmap");
  ASSERT_EQ(map(pages.data(), pages.size(), kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0),
            pages.data());
}

Pages NewMapping() {
  return {static_cast<uint8_t*>(mmap(nullptr, kSize, kReadWrite, kAnonymous, -1, 0)), kSize};
}

void* AttachSegment(void* address, int flags) {
  const int segment = shmget(IPC_PRIVATE, kSize, 0600);
  void* start = shmat(segment, address, flags);
  shmctl(segment, IPC_RMID, nullptr);
  return start;
}

Pages PagesBefore(void* end) {
  return {static_cast<uint8_t*>(end) - reinterpret_cast<uint64_t>(end) % kPage - kSize, kSize};
}

// This is volatile, or the compiler would drop an allocation that it sees no use for.
uint8_t* volatile block = nullptr;

Pages EndOfNewBlock() {
  block = static_cast<uint8_t*>(std::malloc(kBlockSize));
  return PagesBefore(block + kBlockSize);
}

void ResizeBlock(size_t size) {
  void* const resized = std::realloc(block, size);
  ASSERT_NE(resized, nullptr);
  block = static_cast<uint8_t*>(resized);
}

// The block is at the top of its heap, above a gap for whatever registration allocates.
Pages EndOfNewHeapBlock() {
  mallopt(M_MMAP_MAX, 0);
  void* volatile gap = std::malloc(size_t{1} << 20);
  const Pages pages = EndOfNewBlock();
  std::free(gap);
  return pages;
}

// Frees the block, and allocates a larger one that covers its addresses.
void FreeAndAllocate(void (*between)()) {
  std::free(block);
  between();
  block = static_cast<uint8_t*>(std::malloc(4 * kBlockSize));
}

struct Method {
  const char* name;
  Pages (*make)();
  void (*replace)(Pages);  // Leaves new memory at the same addresses.
};

void PrintTo(const Method& method, std::ostream* out) { *out << method.name; }

const std::vector<Method> kMethods{
    {"munmap", NewMapping,
     [](Pages pages) {
       munmap(pages.data(), kSize);
       MapBypassingShim(pages);
     }},
    {"syscall", NewMapping,
     [](Pages pages) {
       syscall(SYS_munmap, pages.data(), kSize);
       MapBypassingShim(pages);
     }},
    {"unseen_munmap", NewMapping,
     [](Pages pages) {
       LibcFunction(munmap, "munmap")(pages.data(), kSize);
       ASSERT_EQ(mmap(pages.data(), kSize, kReadWrite, kAnonymous, -1, 0), pages.data());
     }},
    {"mmap_over", NewMapping,
     [](Pages pages) {
       (void)mmap(pages.data(), kSize, kReadWrite, kAnonymous | MAP_FIXED, -1, 0);
     }},
    {"mremap_away", NewMapping,
     [](Pages pages) {
       mremap(pages.data(), kSize, kSize, MREMAP_MAYMOVE | MREMAP_FIXED, NewMapping().data());
       MapBypassingShim(pages);
     }},
    {"mremap_over", NewMapping,
     [](Pages pages) {
       mremap(NewMapping().data(), kSize, kSize, MREMAP_MAYMOVE | MREMAP_FIXED, pages.data());
     }},
    {"madvise", NewMapping, [](Pages pages) { madvise(pages.data(), kSize, MADV_DONTNEED); }},
    {"shmat_over", NewMapping, [](Pages pages) { AttachSegment(pages.data(), SHM_REMAP); }},
    {"shmdt", [] { return Pages(static_cast<uint8_t*>(AttachSegment(nullptr, 0)), kSize); },
     [](Pages pages) {
       shmdt(pages.data());
       MapBypassingShim(pages);
     }},
    {"sbrk",
     [] {
       mallopt(M_TRIM_THRESHOLD, INT32_MAX);
       EndOfNewHeapBlock();
       sbrk(2 * kSize);
       return PagesBefore(sbrk(0));
     },
     [](Pages) {
       sbrk(-2 * intptr_t{kSize});
       sbrk(2 * kSize);
     }},
    {"free", EndOfNewBlock,
     [](Pages pages) {
       std::free(block);
       MapBypassingShim(pages);
     }},
    {"realloc_moves", EndOfNewBlock,
     [](Pages pages) {
       (void)mmap(block + malloc_usable_size(block), kPage, PROT_NONE,
                  kAnonymous | MAP_FIXED_NOREPLACE, -1, 0);
       ResizeBlock(2 * kBlockSize);
       MapBypassingShim(pages);
     }},
    {"realloc_shrinks", EndOfNewBlock,
     [](Pages pages) {
       ResizeBlock(kBlockSize / 2);
       MapBypassingShim(pages);
     }},
    {"heap_shrinks", EndOfNewHeapBlock, [](Pages) { FreeAndAllocate([] {}); }},
    {"malloc_trim",
     [] {
       mallopt(M_TRIM_THRESHOLD, INT32_MAX);
       return EndOfNewHeapBlock();
     },
     [](Pages) { FreeAndAllocate([] { malloc_trim(0); }); }},
    // The second thread gets the arena that the first has left.
    {"threads_heap_shrinks",
     [] {
       Pages pages;
       std::thread([&] { pages = EndOfNewHeapBlock(); }).join();
       return pages;
     },
     [](Pages) { std::thread(FreeAndAllocate, [] {}).join(); }},
};

class Unmapping : public Verbs {
 protected:
  Buffer Register(Pages pages) const {
    std::ranges::fill(pages, kOld);
    return {pages, ibv_reg_mr(pd, pages.data(), pages.size(), kEveryAccess)};
  }

  ibv_wc_status WriteTo(const Buffer& target, size_t offset, size_t size) const {
    return Do(Rdma(IBV_WR_RDMA_WRITE, target.address(offset), target.mr->rkey),
              {local.sge(0, size)});
  }

  void ExpectWritable(const Buffer& target, size_t offset, size_t size) {
    Connect();
    EXPECT_EQ(WriteTo(target, offset, size), IBV_WC_SUCCESS);
    EXPECT_EQ(target.copy(offset, size), local.copy(0, size));
  }
};

class EachWay : public Unmapping, public testing::WithParamInterface<Method> {};

// Each access may fail, or reach the old pages, as it does where the daemon has them mapped.
TEST_P(EachWay, NoAccessReachesTheNewMemory) {
  constexpr size_t kPart = 2 * kPage;
  Buffer gone;
  ibv_mw* window = ibv_alloc_mw(pd, IBV_MW_TYPE_1);
  const auto into_local = [&] { return std::vector{local.sge(0, kPart)}; };
  const std::vector<std::function<void()>> accesses{
      [&] { Do({.opcode = IBV_WR_SEND}, into_local()); },
      [&] { Do(Rdma(IBV_WR_RDMA_WRITE, gone.address(), window->rkey), into_local()); },
      [&] { WriteTo(gone, 0, kPart); },
      [&] { Do(Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey), {gone.sge(0, kPart)}); },
      [&] { Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), {gone.sge(0, kPart)}); },
      [&] { Do(Rdma(IBV_WR_RDMA_READ, gone.address(), gone.mr->rkey), into_local()); },
      [&] {
        Do(Rdma(IBV_WR_ATOMIC_FETCH_AND_ADD, gone.address(), gone.mr->rkey), {local.sge(0, 8)});
      },
  };
  std::vector<std::pair<Endpoint, Endpoint>> connections;
  for (size_t i = 0; i < accesses.size(); ++i) {
    Connect();
    connections.emplace_back(a, b);
  }
  gone = Register(GetParam().make());
  ASSERT_NE(gone.mr, nullptr);
  ASSERT_EQ(PostReceive(connections[0].second, {gone.sge(0, kPart)}), 0);
  ibv_mw_bind binding{
      0, IBV_SEND_SIGNALED, {gone.mr, gone.address(), kPart, IBV_ACCESS_REMOTE_WRITE}};
  ASSERT_EQ(ibv_bind_mw(a.qp, window, &binding), 0);
  ASSERT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);

  ASSERT_NO_FATAL_FAILURE(GetParam().replace(gone.bytes));
  // A thread's heap keeps a mapping that it has shrunk, and shared pages then keep their contents.
  ASSERT_TRUE(SharesPages() || std::ranges::count(gone.bytes, 0) == kSize) << "the pages stayed";
  std::ranges::fill(gone.bytes, kSecret);

  for (size_t i = 0; i < accesses.size(); ++i) {
    std::tie(a, b) = connections[i];
    accesses[i]();
    EXPECT_EQ(std::ranges::count(gone.bytes, kSecret), kSize) << "access " << i << " wrote to it";
    for (const Buffer& other : {local, remote}) {
      EXPECT_NE(other.copy(0, 8), std::vector(8, kSecret)) << "access " << i << " read it";
    }
  }
  EXPECT_EQ(ibv_dealloc_mw(window), 0);
  EXPECT_EQ(ibv_dereg_mr(gone.mr), 0);
  EXPECT_EQ(std::ranges::count(gone.bytes, kSecret), kSize);
  ExpectWritable(Register(gone.bytes), 0, kSize);
}

INSTANTIATE_TEST_SUITE_P(Unmapping, EachWay, testing::ValuesIn(kMethods),
                         testing::PrintToStringParamName());

TEST_F(Unmapping, TheRestOfTheRegionWorks) {
  const Buffer region = Register(NewMapping());
  const Pages hole = region.bytes.subspan(4 * kPage, 2 * kPage);
  ASSERT_EQ(munmap(hole.data(), hole.size()), 0);
  MapBypassingShim(hole);
  ASSERT_EQ(mremap(&region.bytes[8 * kPage], 8 * kPage, 6 * kPage, 0), &region.bytes[8 * kPage]);
  ExpectWritable(region, 0, 4 * kPage);
  ExpectWritable(region, 6 * kPage, 8 * kPage);

  EXPECT_EQ(WriteTo(region, 3 * kPage, 4 * kPage), denied());
  EXPECT_EQ(std::ranges::count(hole, 0), hole.size());
  EXPECT_EQ(ibv_dereg_mr(region.mr), 0);
}

TEST_F(Unmapping, CallsThatLeaveThePagesInPlaceTakeNothing) {
  const Buffer region = Register(NewMapping());
  uint8_t* const start = region.bytes.data();
  EXPECT_EQ(munmap(start + 1, kPage), -1);
  EXPECT_EQ(mmap(start, kSize, kReadWrite, MAP_PRIVATE | MAP_FIXED, -1, 0), MAP_FAILED);
  EXPECT_EQ(errno, EBADF);
  EXPECT_EQ(mmap(start, kSize, kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0), MAP_FAILED);
  EXPECT_EQ(mremap(start, kSize, size_t{1} << 60, MREMAP_MAYMOVE), MAP_FAILED);
  EXPECT_EQ(madvise(start, kSize, MADV_WILLNEED), 0);
  ExpectWritable(region, 0, kSize);

  const Buffer segment = Register({static_cast<uint8_t*>(AttachSegment(nullptr, 0)), kSize});
  EXPECT_EQ(madvise(segment.bytes.data(), kSize, MADV_DONTNEED), 0);
  ExpectWritable(segment, 0, kSize);
}

TEST_F(Unmapping, ABlockThatIsReallocatedInPlaceKeepsItsRegion) {
  EndOfNewBlock();
  const Buffer region = Register(PagesBefore(block + 2 * kSize));
  const auto address = reinterpret_cast<uint64_t>(block);
  for (const size_t size : {kBlockSize / 2, kBlockSize / 2 + 1}) {
    ResizeBlock(size);
    ASSERT_EQ(reinterpret_cast<uint64_t>(block), address);
  }
  ExpectWritable(region, 0, kSize);
}

// A registration cache reuses such an MR.
TEST_F(Unmapping, FreedMemoryThatStaysMappedKeepsItsRegion) {
  mallopt(M_TRIM_THRESHOLD, INT32_MAX);
  const Buffer region = Register(EndOfNewHeapBlock());
  FreeAndAllocate([] {});
  ExpectWritable(region, 0, kSize);
}

TEST_F(Unmapping, AChildThatUnmapsTakesNothingFromItsParent) {
  const Buffer region = Register(NewMapping());
  EXPECT_EQ(StatusOfChild([&] { return munmap(region.bytes.data(), kSize); }), 0);
  ExpectWritable(region, 0, kSize);
}

TEST_F(Unmapping, NoWriteThatIsUnderWayLandsAfterTheCallHasReturned) {
  for (int round = 0; round < 20; ++round) {
    Connect();
    const Buffer region = Register(NewMapping());
    for (int i = 0; i < 60; ++i) {
      Post(a, Rdma(IBV_WR_RDMA_WRITE, region.address(), region.mr->rkey), {local.sge(0, kSize)});
    }
    ASSERT_NE(mmap(region.bytes.data(), kSize, kReadWrite, kAnonymous | MAP_FIXED, -1, 0),
              MAP_FAILED);
    WriteTo(region, 0, 8);
    EXPECT_EQ(std::ranges::count(region.bytes, 0), kSize);
  }
}

// UCX and libfabric find these functions with dlsym and patch them, to see malloc's calls too.
TEST_F(Unmapping, ALibraryThatLooksForTheCLibrarysFunctionsFindsThem) {
  for (const char* name :
       {"mmap", "munmap", "mremap", "madvise", "shmat", "shmdt", "brk", "sbrk"}) {
    for (void* handle : {RTLD_DEFAULT, RTLD_NEXT}) {
      Dl_info found{};
      ASSERT_NE(dladdr(dlsym(handle, name), &found), 0);
      EXPECT_THAT(found.dli_fname, testing::EndsWith("libc.so.6")) << name;
    }
  }
}

}  // namespace
}  // namespace verbsd::api
