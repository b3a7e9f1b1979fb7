#include <sys/mman.h>

#include "tests/harness/api/fixture.h"

// ibv_rereg_mr and ibv_advise_mr.
namespace verbsd::api {
namespace {

constexpr int kOnDemand = IBV_ACCESS_ON_DEMAND | IBV_ACCESS_LOCAL_WRITE;

class Reregistration : public Verbs {
 protected:
  // Returns an errno.
  static int Change(ibv_mr* mr, int flags, ibv_pd* to, std::span<uint8_t> bytes, int access) {
    return ibv_rereg_mr(mr, flags, to, bytes.data(), bytes.size(), access) == 0 ? 0 : errno;
  }
  static int Allow(ibv_mr* mr, int access) {
    return Change(mr, IBV_REREG_MR_CHANGE_ACCESS, nullptr, {}, access);
  }
  static int Move(ibv_mr* mr, std::span<uint8_t> bytes) {
    return Change(mr, IBV_REREG_MR_CHANGE_TRANSLATION, nullptr, bytes, 0);
  }
  // A refusal ends a connection, so each WRITE has its own.
  ibv_wc_status WriteTo(const Buffer& target) {
    Connect();
    return Do(Rdma(IBV_WR_RDMA_WRITE, target.address(), key), {local.sge(0, 3 * kPage)});
  }
  void SetUp() override {
    Verbs::SetUp();
    key = remote.mr->rkey;
  }

  uint32_t key = 0;
};

TEST_F(Reregistration, TheSameKeyReachesTheNewMemoryAndNoLongerTheOld) {
  const Buffer moved{Map(8 * kPage).subspan(100, 6 * kPage), remote.mr};
  const auto before = remote.copy(0, 3 * kPage);
  ASSERT_EQ(Move(remote.mr, moved.bytes), 0);
  EXPECT_EQ(WriteTo(remote), denied());
  EXPECT_EQ(remote.copy(0, 3 * kPage), before);

  ASSERT_EQ(munmap(remote.bytes.data() - 64, remote.bytes.size()), 0);
  EXPECT_EQ(WriteTo(moved), IBV_WC_SUCCESS);
  EXPECT_EQ(moved.copy(0, 3 * kPage), local.copy(0, 3 * kPage));
  ASSERT_EQ(munmap(moved.bytes.data() - 100, 8 * kPage), 0);
  Buffer other{{moved.bytes.data() - 100, 8 * kPage}};
  ASSERT_EQ(mmap(other.bytes.data(), 8 * kPage, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0),
            other.bytes.data());
  EXPECT_NE(WriteTo(moved), IBV_WC_SUCCESS) << "the new pages are watched for unmapping";
  EXPECT_THAT(other.bytes, testing::Each(0));
  EXPECT_EQ(ibv_dereg_mr(remote.mr), 0);
}

TEST_F(Reregistration, AccessAndDomainChangeAndTheContentsStay) {
  const auto before = remote.copy(0, remote.bytes.size());
  ASSERT_EQ(Allow(remote.mr, IBV_ACCESS_LOCAL_WRITE), 0);
  EXPECT_EQ(WriteTo(remote), denied());
  ibv_pd* other = ibv_alloc_pd(context);
  ASSERT_EQ(Change(remote.mr, IBV_REREG_MR_CHANGE_PD | IBV_REREG_MR_CHANGE_ACCESS, other, {},
                   kEveryAccess),
            0);
  EXPECT_EQ(WriteTo(remote), denied());
  EXPECT_EQ(remote.copy(0, remote.bytes.size()), before);
  EXPECT_EQ(ibv_dealloc_pd(other), EBUSY);

  ASSERT_EQ(Change(remote.mr, IBV_REREG_MR_CHANGE_PD, pd, {}, 0), 0);
  EXPECT_EQ(ibv_dealloc_pd(other), 0);
  EXPECT_EQ(WriteTo(remote), IBV_WC_SUCCESS);
  EXPECT_EQ(remote.copy(0, 3 * kPage), local.copy(0, 3 * kPage));
}

TEST_F(Reregistration, NewAccessDoesNotGiveARegionTheMemoryThatHasReplacedItsOwn) {
  const std::span<uint8_t> pages = Map(4 * kPage);
  ASSERT_EQ(Move(remote.mr, pages), 0);
  ASSERT_NE(mmap(pages.data(), kPage, PROT_READ | PROT_WRITE,
                 MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
            MAP_FAILED);
  EXPECT_EQ(Allow(remote.mr, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE), EFAULT);
  WriteTo({pages, remote.mr});
  EXPECT_THAT(pages.first(kPage), testing::Each(0));
}

TEST_F(Reregistration, ARefusalLeavesTheRegionAsItWas) {
  const std::span<uint8_t> read_only = Map(4 * kPage);
  ASSERT_EQ(mprotect(read_only.data(), read_only.size(), PROT_READ), 0);
  EXPECT_EQ(Move(remote.mr, read_only), EFAULT);
  EXPECT_EQ(Allow(ibv_reg_mr(pd, read_only.data(), kPage, 0), IBV_ACCESS_LOCAL_WRITE), EFAULT);
  EXPECT_EQ(Allow(remote.mr, IBV_ACCESS_REMOTE_WRITE), EINVAL);
  EXPECT_EQ(Change(remote.mr, 0, nullptr, {}, 0), EINVAL);

  Connect();
  ibv_mw_bind binding{.send_flags = IBV_SEND_SIGNALED,
                      .bind_info = {remote.mr, remote.address(), 64, IBV_ACCESS_REMOTE_READ}};
  ASSERT_EQ(ibv_bind_mw(a.qp, ibv_alloc_mw(pd, IBV_MW_TYPE_1), &binding), 0);
  ASSERT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(Move(remote.mr, Map(4 * kPage)), EBUSY);
  EXPECT_EQ(WriteTo(remote), IBV_WC_SUCCESS);
  EXPECT_EQ(remote.copy(0, 3 * kPage), local.copy(0, 3 * kPage));
}

class Advice : public Verbs {
 protected:
  int Advise(ibv_advise_mr_advice advice, ibv_sge range,
             uint32_t flags = IBV_ADVISE_MR_FLAG_FLUSH) const {
    return ibv_advise_mr(pd, advice, flags, &range, 1);
  }
};

TEST_F(Advice, PrefetchingMakesJustThosePagesPresent) {
  const std::span<uint8_t> bytes = Map(4 * kPage);
  ASSERT_EQ(madvise(bytes.data(), bytes.size(), MADV_NOHUGEPAGE), 0);
  ASSERT_EQ(madvise(bytes.data(), bytes.size(), MADV_DONTNEED), 0);
  const ibv_mr* mr = ibv_reg_mr_iova(pd, bytes.data(), bytes.size(), 16 * kPage, kOnDemand);
  const auto present = [&] {
    std::vector<uint8_t> pages(4);
    EXPECT_EQ(mincore(bytes.data(), bytes.size(), pages.data()), 0);
    return pages;
  };
  EXPECT_EQ(Advise(IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT, {16 * kPage, 4 * kPage, mr->lkey}), 0);
  EXPECT_THAT(present(), testing::Each(0));
  EXPECT_EQ(Advise(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, {18 * kPage - 1, 2, mr->lkey}), 0);
  EXPECT_THAT(present(), testing::ElementsAre(0, 1, 1, 0));
}

TEST_F(Advice, ErrorsAreThoseOfHardware) {
  constexpr auto kRead = IBV_ADVISE_MR_ADVICE_PREFETCH;
  const Buffer read_only = NewBuffer(2 * kPage, IBV_ACCESS_ON_DEMAND);
  const ibv_sge all = read_only.sge(0, 2 * kPage);
  EXPECT_EQ(Advise(kRead, all), 0);
  EXPECT_EQ(Advise(kRead, all, 2), EINVAL);
  EXPECT_EQ(Advise(static_cast<ibv_advise_mr_advice>(3), all), EOPNOTSUPP);
  EXPECT_EQ(Advise(IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, all), EPERM);
  EXPECT_EQ(Advise(kRead, read_only.sge(1, 2 * kPage)), EFAULT);
  EXPECT_EQ(Advise(kRead, local.sge(0, 1)), ENOENT) << "it is not on demand";
  ASSERT_EQ(munmap(read_only.bytes.data() - 64, kPage), 0);
  EXPECT_EQ(Advise(kRead, all), EFAULT);
  EXPECT_EQ(Advise(kRead, all, 0), 0);
  pd = ibv_alloc_pd(context);
  EXPECT_EQ(Advise(kRead, all), EPERM);
}

}  // namespace
}  // namespace verbsd::api
