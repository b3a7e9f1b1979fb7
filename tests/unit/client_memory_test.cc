#include "datapath/memory/client_memory.h"

#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>

#include <csignal>
#include <numeric>

#include <gtest/gtest.h>

// The daemon's access to a program's memory, with this process as the program.
namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

class Memory : public testing::Test {
 protected:
  static constexpr size_t kPage = 4096;

  Memory() {
    MakeUnreachable(pages + 3 * kPage);
    std::iota(data.begin(), data.end(), 1);
  }
  ~Memory() override { munmap(pages, 4 * kPage); }

  // Maps a page beyond the end of a file, since a new thread's mappings could fill a hole.
  static void MakeUnreachable(void* page) {
    const UniqueFd empty(memfd_create("empty", 0));
    ASSERT_EQ(mmap(page, kPage, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, empty.get(), 0),
              page);
  }

  verbs::Location At(size_t offset) const {
    return {reinterpret_cast<uint64_t>(pages) + offset, shared};
  }

  uint64_t calls() const { return counters[DeviceCounter::kMemoryCalls]; }

  uint64_t guard = 0;
  DeviceCounters counters;
  Carriers carriers{[] {}, 1min};  // Under an emulator, a call can be as slow as a stall.
  Staging staging{carriers};
  std::unique_ptr<abi::PayloadRing> payloads = std::make_unique<abi::PayloadRing>();
  std::unique_ptr<EventLoop> loop = std::make_unique<EventLoop>();
  ClientMemory memory{UniqueFd(open("/proc/self/mem", O_RDWR)),
                      0,
                      *payloads,
                      staging,
                      *loop,
                      counters,
                      [](StallEnd) {}};
  std::array<uint8_t, 1024> data{};
  verbs::SharedPages shared;
  uint8_t* pages = static_cast<uint8_t*>(
      mmap(nullptr, 4 * kPage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
};

TEST_F(Memory, JoinsAdjacentWritesIntoOneCall) {
  for (uint32_t i = 0; i < 12; ++i) memory.Write(At(i * data.size()), {data}, {i, i % 3 == 2});
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(counters[DeviceCounter::kMemoryCalls], 1);
  for (size_t i = 0; i < 3 * kPage; ++i) ASSERT_EQ(pages[i], data[i % data.size()]);
}

TEST_F(Memory, AFaultNamesTheFirstWriteNotPlacedAndStopsTheRest) {
  for (uint32_t i = 10; i < 14; ++i) memory.Write(At(i * data.size()), {data}, {i});
  memory.Write(At(0), {data}, {99});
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
  memory.Write(At(8), {Bytes(data).first(1)}, {});
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(read(8), data[0]);
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(memory.ReadPosted(At(3 * kPage), 1).empty());
}

TEST_F(Memory, APageReadAheadIsNotGivenToAnotherClient) {
  std::ranges::copy(data, pages);
  for (size_t i = 0; i < 2; ++i) EXPECT_EQ(memory.ReadPosted(At(i), 1).front(), data[i]);
  ClientMemory gone(UniqueFd(open("/dev/null", O_RDWR)), 0, *payloads, staging, *loop, counters,
                    {});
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
  memory.Write(At(kPage - 24), {data}, {.ends_message = true});
  memory.Write(At(2 * kPage - 24), {data}, {.ends_message = true});
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(pages[kPage - 1], data[23]);
  EXPECT_EQ(pages[kPage], 0);
  EXPECT_EQ(daemons_view.front(), data[24]);
  EXPECT_EQ(daemons_view.back(), data[23]);
  EXPECT_EQ(pages[2 * kPage], data[24]);
  EXPECT_EQ(memory.Read(At(kPage - 24), 100).size(), 24);
  EXPECT_EQ(memory.Read(At(kPage), 100).data(), daemons_view.data());
}

class ByPid : public Memory {
 protected:
  void SetUp() override {
    if (process_vm_readv(getpid(), nullptr, 0, nullptr, 0, 0) != 0 && errno == ENOSYS) {
      GTEST_SKIP() << "there is no process_vm_readv, as under qemu-user";
    }
  }

  void UseOwnPid() { memory.gate().process().UsePid(getpid(), reinterpret_cast<uint64_t>(&guard)); }
};

TEST_F(ByPid, ScatteredWritesShareOneCallAndStillStopAtAFault) {
  UseOwnPid();
  for (uint32_t i = 0; i < 6; ++i) memory.Write(At(2 * data.size() * i), {data}, {i, true});
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(calls(), 1);
  for (size_t i = 0; i < 3 * kPage; ++i) {
    ASSERT_EQ(pages[i], i / data.size() % 2 == 0 ? data[i % data.size()] : 0);
  }
  for (const uint32_t offset : {1024, 3 * 4096, 3072}) memory.Write(At(offset), {data}, {offset});
  EXPECT_EQ(memory.Flush().failed_tag, 3 * 4096);
  EXPECT_EQ(pages[1024], data[0]);
  EXPECT_EQ(pages[3072], 0);
}

TEST_F(ByPid, PagesThatWereProtectedLaterAreStillReached) {
  UseOwnPid();
  mprotect(pages + kPage, kPage, PROT_NONE);
  for (uint32_t i = 0; i < 12; ++i) memory.Write(At(i * data.size()), {data}, {i});
  EXPECT_FALSE(memory.Flush().failed());
  for (size_t done = 0; done < 3 * kPage;) {
    const Bytes part = memory.Read(At(done), 3 * kPage - done);
    ASSERT_FALSE(part.empty());
    for (const uint8_t byte : part) ASSERT_EQ(byte, data[done++ % data.size()]);
  }
}

// The child has the same addresses, so only the guard page tells the two apart.
TEST_F(Memory, APidThatMeansAnotherProcessIsNotUsed) {
  const pid_t other = fork();
  if (other == 0) _exit(pause());
  memory.gate().process().UsePid(other, reinterpret_cast<uint64_t>(&guard));
  for (uint32_t i = 0; i < 12; ++i) memory.Write(At(i * data.size()), {data}, {i});
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(pages[0], data[0]);
  kill(other, SIGKILL);
  waitpid(other, nullptr, 0);
}

TEST_F(ByPid, OnceTheGuardPageIsGoneNothingIsMovedByPid) {
  memory.gate().process().UsePid(getpid(), At(2 * kPage).address);
  MakeUnreachable(pages + 2 * kPage);
  for (const uint64_t expected_calls : {3, 5}) {
    for (const size_t offset : {0, 2048}) memory.Write(At(offset), {data}, {});
    EXPECT_FALSE(memory.Flush().failed());
    EXPECT_EQ(calls(), expected_calls);
  }
}

class ShortMessages : public Memory {
 protected:
  void Receive(size_t offset, size_t size) {
    memory.Write(At(offset), {Bytes(data).first(size)}, {.is_whole_receive = true});
    EXPECT_FALSE(memory.Flush().failed());
    memory.payloads().Publish(64);
  }
};

TEST_F(ShortMessages, NeedNoCallUntilAnotherAccessFollows) {
  Receive(0, 8);
  Receive(64, 8);
  EXPECT_EQ(calls(), 0);
  EXPECT_EQ(payloads->producer, 2);
  payloads->consumer = 1;
  EXPECT_EQ(memory.Read(At(64), 1).front(), data[0]);
  EXPECT_EQ(pages[0], 0) << "the shim had placed the first, and the program may have reused it";
  EXPECT_EQ(payloads->placed_by_worker, 2);
}

TEST_F(ShortMessages, ThatTheShimMayStillCopyTakeInALaterWrite) {
  Receive(0, 8);
  memory.Write(At(6), {Bytes(data).subspan(100, 4)}, {});
  EXPECT_FALSE(memory.Flush().failed());
  EXPECT_EQ(pages[6], data[100]);
  EXPECT_TRUE(std::ranges::equal(Bytes(payloads->bytes).first(8), Bytes(pages, 8)));
  EXPECT_EQ(payloads->amendments, 1);
}

TEST_F(ShortMessages, FailIfTheirFirstPartDoes) {
  memory.Write(At(3 * kPage), {data}, {.tag = 7, .is_whole_receive = true});
  memory.Write(At(0), {Bytes(pages + kPage, 2048)}, {.tag = 7, .is_whole_receive = true});
  EXPECT_EQ(memory.Flush().failed_tag, 7);
}

TEST_F(ShortMessages, KeepTheWorkersIndexCurrentThoughTheShimPlacesThemAll) {
  for (uint32_t i = 1; i <= 1000; ++i) {
    Receive(0, 8);
    payloads->consumer = i;
  }
  EXPECT_GT(payloads->placed_by_worker, 900);
}

TEST_F(ShortMessages, NeverOverwriteOnesThatTheShimHasNotPlaced) {
  for (uint32_t i = 0; i < 5000; ++i) {
    data[0] = static_cast<uint8_t>(i);
    Receive(0, 1 + i * 37 % data.size());
    ASSERT_EQ(payloads->producer, i + 1);
    if (i < 80) continue;
    const uint32_t oldest = payloads->consumer++;
    ASSERT_EQ(payloads->bytes[payloads->entries[oldest % payloads->entries.size()].offset],
              static_cast<uint8_t>(oldest));
  }
}

TEST_F(ShortMessages, ThatAreLeftForLongArePlacedAndSoAreTheNextAtOnce) {
  Receive(0, 8);
  loop->timers().Advance(loop->now() + 10ms);
  EXPECT_EQ(pages[0], data[0]);
  Receive(64, 8);
  EXPECT_EQ(pages[64], data[0]);
}

}  // namespace
}  // namespace verbsd::datapath
