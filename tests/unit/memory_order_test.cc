#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <functional>
#include <future>

#include <gtest/gtest.h>

#include "datapath/memory/client_memory.h"

// What another thread can see in the middle of an access to shared pages. A race would show that
// only now and then, so these tests stop the access with a page fault.
namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

class MemoryOrder : public testing::Test {
 protected:
  struct Accessor {
    DeviceCounters counters;
    Carriers carriers;
    Staging staging{carriers};
    std::unique_ptr<abi::PayloadRing> payloads = std::make_unique<abi::PayloadRing>();
    std::unique_ptr<EventLoop> loop = std::make_unique<EventLoop>();
    ClientMemory memory{{}, 0, *payloads, staging, *loop, counters, [](StallEnd) {}};
  };

  ~MemoryOrder() override { munmap(pages.data(), pages.size()); }

  verbs::Location At(size_t offset) const { return {offset, {0, pages}}; }

  // Runs `access`, and calls `meanwhile` just before its first store to the second page.
  void Interleave(const std::function<void()>& access, const std::function<void()>& meanwhile) {
    static std::function<void()> on_fault;
    on_fault = [&] {
      mprotect(&pages[page], page, PROT_READ | PROT_WRITE);
      meanwhile();
    };
    struct sigaction ours {};
    struct sigaction before {};
    ours.sa_handler = [](int) { on_fault(); };
    ours.sa_flags = SA_RESETHAND;
    sigaction(SIGSEGV, &ours, &before);
    mprotect(&pages[page], page, PROT_READ);
    access();
    sigaction(SIGSEGV, &before, nullptr);
  }

  const size_t page = getpagesize();
  const MutableBytes pages{static_cast<uint8_t*>(mmap(nullptr, 2 * page, PROT_READ | PROT_WRITE,
                                                      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)),
                           2 * page};
  Accessor one, another;
};

TEST_F(MemoryOrder, AllOfAMessageIsInPlaceBeforeItsFinalWord) {
  for (const size_t body : {1, 8, 100, 1000, 4088}) {
    std::ranges::fill(pages, 0);
    const std::vector<uint8_t> message(body + sizeof(uint64_t), 1);
    size_t in_place = 0;
    Interleave([&] { one.memory.Write(At(page - body), {message}, {.ends_message = true}); },
               [&] { in_place = std::ranges::count(pages, 1); });
    EXPECT_EQ(in_place, body);
    EXPECT_EQ(std::ranges::count(pages, 1), message.size());
  }
}

TEST_F(MemoryOrder, AnAtomicOfAnotherWorkerNeitherComesBetweenALoadAndItsStoreNorWaits) {
  std::optional<uint64_t> first, second;
  const auto add = [&](Accessor& who) { return who.memory.Update(At(page), {.operand = 1}); };
  Interleave([&] { first = add(one); },
             [&] { second = std::async(std::launch::async, add, std::ref(another)).get(); });
  EXPECT_EQ(first, 0);
  EXPECT_EQ(second, std::nullopt);
  ASSERT_TRUE(another.memory.is_stalled());
  another.loop->timers().Advance(Now() + 1s);
  EXPECT_EQ(add(another), 1);
  Bytes word = pages.subspan(page);
  EXPECT_EQ(Take<uint64_t>(word), 2);
}

}  // namespace
}  // namespace verbsd::datapath
