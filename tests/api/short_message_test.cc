#include <dlfcn.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <thread>
#include <utility>

#include "tests/harness/api/fixture.h"

// Short messages reach their buffers when the program polls. No program should be able to tell.
namespace verbsd::api {
namespace {

using testing::Each;

thread_local std::function<void()> before_next_command;

// The shim sends each command to the daemon with this.
extern "C" ssize_t sendmsg(int socket, const msghdr* message, int flags) {
  if (before_next_command) std::exchange(before_next_command, nullptr)();
  static const auto next = reinterpret_cast<decltype(&::sendmsg)>(dlsym(RTLD_NEXT, "sendmsg"));
  return next(socket, message, flags);
}

class ShortMessage : public Verbs {
 protected:
  static constexpr size_t kSize = 64;

  void SetUp() override {
    Verbs::SetUp();
    Connect();
    NewInbox();
  }

  // An MR without a whole page is never in shared pages. The hole that this one can leave lies
  // between two other pages, so no larger mapping fills it.
  void NewInbox() {
    inbox.bytes = Map(3 * kPage).subspan(kPage, kSize);
    inbox.mr = ibv_reg_mr(pd, inbox.bytes.data(), kSize, kEveryAccess);
  }

  ibv_comp_channel* ConnectWithChannel() {
    ibv_comp_channel* channel = ibv_create_comp_channel(context);
    Connect({}, {.cq = ibv_create_cq(context, 8, nullptr, channel, 0)});
    return channel;
  }

  // Returns once the message has arrived. Arming a CQ is the one way to know without polling.
  void SendWithoutPolling() {
    ibv_comp_channel* channel = ConnectWithChannel();
    ASSERT_EQ(ibv_req_notify_cq(b.cq, 0), 0);
    PostPair();
    ASSERT_TRUE(IsReadable(channel->fd, 10'000));
  }

  void PostPair() const {
    ASSERT_EQ(PostReceive(b, {inbox.sge(0, kSize)}), 0);
    ASSERT_EQ(Post(a, {.opcode = IBV_WR_SEND}, {local.sge(0, kSize)}), 0);
  }

  void UnmapBehindTheShimsBack() const {
    void* function = dlsym(dlopen("libc.so.6", RTLD_NOLOAD | RTLD_LAZY), "munmap");
    ASSERT_EQ(reinterpret_cast<decltype(&munmap)>(function)(inbox.bytes.data(), kPage), 0);
  }

  void MapAgain() const {
    ASSERT_EQ(mmap(inbox.bytes.data(), kPage, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
              inbox.bytes.data());
  }

  Buffer inbox;
};

TEST_F(ShortMessage, ThousandsOfEverySizeArriveWholeHoweverLateTheyArePolled) {
  constexpr size_t kCount = 3000, kSlot = 1100;
  Connect({.depth = 4096},
          {.cq = ibv_create_cq(context, 4096, nullptr, nullptr, 0), .depth = 4096});
  const Buffer slots = NewBuffer(kCount * kSlot);
  const auto size = [](size_t i) { return i * 7 % kSlot; };
  for (size_t i = 0; i < kCount; ++i) ASSERT_EQ(PostReceive(b, {slots.sge(i * kSlot, kSlot)}), 0);
  for (size_t i = 0; i < kCount; ++i) {
    ASSERT_EQ(Post(a, {.opcode = IBV_WR_SEND}, {local.sge(i, size(i))}), 0);
  }
  for (size_t i = 0; i < kCount; ++i) {
    ASSERT_EQ(NextCompletion(b.cq).byte_len, size(i));
    ASSERT_EQ(slots.copy(i * kSlot, size(i)), local.copy(i, size(i))) << i;
  }
}

TEST_F(ShortMessage, ALaterReadSeesItAndALaterWriteReplacesIt) {
  PostPair();
  ASSERT_EQ(
      Post(a, Rdma(IBV_WR_RDMA_READ, inbox.address(), inbox.mr->rkey), {remote.sge(0, kSize)}), 0);
  ibv_send_wr write = Rdma(IBV_WR_RDMA_WRITE, inbox.address(), inbox.mr->rkey);
  write.send_flags |= IBV_SEND_FENCE;
  ASSERT_EQ(Post(a, write, {local.sge(kSize, kSize)}), 0);
  ASSERT_TRUE(Eventually([&] { return inbox.copy(0, kSize) == local.copy(kSize, kSize); }));
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(remote.copy(0, kSize), local.copy(0, kSize));
  EXPECT_EQ(inbox.copy(0, kSize), local.copy(kSize, kSize));
}

TEST_F(ShortMessage, AProgramThatOnlyWatchesItsBufferSeesIt) {
  PostPair();
  EXPECT_TRUE(Eventually([&] { return inbox.copy(0, kSize) == local.copy(0, kSize); }));
}

TEST_F(ShortMessage, IsInPlaceOnceItsRegionIsDeregisteredAndIsNotWrittenAgain) {
  SendWithoutPolling();
  ASSERT_EQ(ibv_dereg_mr(inbox.mr), 0);
  EXPECT_EQ(inbox.copy(0, kSize), local.copy(0, kSize));
  std::ranges::fill(inbox.bytes, 0);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_THAT(inbox.bytes, Each(0));
}

TEST_F(ShortMessage, WhoseCompletionOverranItsCqIsNotWrittenAfterDeregistration) {
  Connect({}, {.cq = ibv_create_cq(context, 1, nullptr, nullptr, 0)});
  for (int i = 0; i <= b.cq->cqe; ++i) PostPair();
  ASSERT_EQ(NextEvent(), IBV_EVENT_CQ_ERR);
  ASSERT_EQ(ibv_dereg_mr(inbox.mr), 0);
  std::ranges::fill(inbox.bytes, 0);
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_THAT(inbox.bytes, Each(0));
}

TEST_F(ShortMessage, ReachesAPageThatWasProtectedAfterItWasRegistered) {
  ASSERT_EQ(mprotect(inbox.bytes.data(), kPage, PROT_READ), 0);
  PostPair();
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(inbox.copy(0, kSize), local.copy(0, kSize));
}

TEST_F(ShortMessage, ForABufferThatVanishedUnseenIsAnErrorCompletion) {
  UnmapBehindTheShimsBack();
  PostPair();
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(StateOf(b), IBV_QPS_ERR);
}

// The shim places what is waiting before each resize, so the message has to arrive during the call.
TEST_F(ShortMessage, ForABufferThatVanishedUnseenIsAnErrorThoughACqIsResizedMeanwhile) {
  for (const bool its_own : {true, false}) {
    ibv_comp_channel* channel = ConnectWithChannel();
    // One completion that is polled and one that is not make the next move to another slot.
    for (int i = 0; i < 2; ++i) {
      ASSERT_EQ(PostReceive(b, {remote.sge(0, kSize)}), 0);
      ASSERT_EQ(Do({.opcode = IBV_WR_SEND}, {local.sge(0, kSize)}), IBV_WC_SUCCESS);
    }
    ASSERT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
    ASSERT_EQ(ibv_req_notify_cq(b.cq, 0), 0);
    UnmapBehindTheShimsBack();
    before_next_command = [&] {
      PostPair();
      EXPECT_TRUE(IsReadable(channel->fd, 10'000));
    };
    ASSERT_EQ(ibv_resize_cq(its_own ? b.cq : a.cq, 2048), 0);
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_PROT_ERR);
    NewInbox();
  }
}

TEST_F(ShortMessage, NeverReachesWhatIsMappedAtItsAddressNext) {
  SendWithoutPolling();
  ASSERT_EQ(munmap(inbox.bytes.data(), kPage), 0);
  MapAgain();
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_THAT(inbox.bytes, Each(0));
}

TEST_F(ShortMessage, NorIfTheShimLearnsOfTheUnmappingOnlyFromTheNextMapping) {
  SendWithoutPolling();
  UnmapBehindTheShimsBack();
  MapAgain();
  NextCompletion(b.cq);
  EXPECT_THAT(inbox.bytes, Each(0));
}

TEST_F(ShortMessage, NorIfItIsPlacedBetweenThatMappingAndTheShimsCommand) {
  UnmapBehindTheShimsBack();
  before_next_command = [&] {
    PostPair();
    EXPECT_TRUE(Eventually([&] { return inbox.copy(0, kSize) == local.copy(0, kSize); }));
  };
  MapAgain();
  EXPECT_FALSE(before_next_command);
  EXPECT_THAT(inbox.bytes, Each(0));
}

}  // namespace
}  // namespace verbsd::api
