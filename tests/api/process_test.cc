#include <dirent.h>
#include <fcntl.h>
#include <glob.h>
#include <grp.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <filesystem>

#include "tests/harness/api/fixture.h"

// What servers do to their processes: they fork, close descriptors, and drop privilege.
namespace verbsd::api {
namespace {

class Process : public Verbs {
 protected:
  // Connects two new QPs, and returns whether a WRITE between them arrives.
  bool Works() {
    local = NewBuffer(kPage);
    remote = NewBuffer(kPage);
    Connect();
    return Writes();
  }

  bool Writes() {
    ++local.bytes[0];
    return Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), {local.sge(0, 8)}) ==
               IBV_WC_SUCCESS &&
           remote.copy(0, 8) == local.copy(0, 8) && !HasFailure();
  }

  bool WorksAfresh() {
    SetUp();
    return Works();
  }

  static bool Holds(const std::function<bool()>& condition) {
    return StatusOfChild([&] { return condition() ? 0 : 1; }) == 0;
  }

  static bool DropPrivilege() {
    constexpr uid_t kNobody = 65534;
    return setgroups(0, nullptr) == 0 && setgid(kNobody) == 0 && setuid(kNobody) == 0;
  }
};

TEST_F(Process, ClosingOrReplacingUnknownDescriptorsLeavesAConnectionAlone) {
  constexpr int kUnknown = 100, kLast = 1023;
  Connect();
  for (int fd = kUnknown; fd <= kLast; ++fd) EXPECT_EQ(close(fd), -1);
  ASSERT_EQ(dup2(STDERR_FILENO, kUnknown), kUnknown);
  ASSERT_EQ(close_range(kUnknown, kLast, 0), 0);
  EXPECT_EQ(fcntl(kUnknown, F_GETFD), -1);
  for (int fd = kUnknown; fd < kLast / 2; ++fd) ASSERT_EQ(dup2(STDERR_FILENO, fd), fd);
  closefrom(kUnknown);
  EXPECT_EQ(fcntl(kLast / 2 - 1, F_GETFD), -1);
  EXPECT_TRUE(Writes());
  EXPECT_TRUE(Works());
}

TEST_F(Process, AChildGoesOnWithItsParentsContextAndPd) {
  Connect();
  const Endpoint parents = a;
  ibv_mr* parents_mr = local.mr;
  EXPECT_TRUE(Holds([&] {
    return Works() && Post(parents, {.opcode = IBV_WR_SEND}, {}) != 0 &&
           ibv_destroy_qp(parents.qp) == ENOENT && ibv_dereg_mr(parents_mr) == ENOENT && Writes() &&
           Holds([&] { return Works(); });
  }));
  EXPECT_TRUE(Writes());
}

TEST_F(Process, AChildGetsItsOwnAsynchronousEvents) {
  EXPECT_TRUE(Holds([&] {
    ibv_srq_init_attr attributes{.attr = {.max_wr = 1, .max_sge = 1}};
    const Endpoint end = NewEndpoint({.srq = ibv_create_srq(pd, &attributes)});
    return MoveTo(end, IBV_QPS_ERR) == 0 && NextEvent() == IBV_EVENT_QP_LAST_WQE_REACHED;
  }));
  EXPECT_FALSE(IsReadable(context->async_fd, 0));
}

TEST_F(Process, AChildMayWaitForEventsBeforeAnyOtherCall) {
  ASSERT_EQ(fcntl(context->async_fd, F_SETFL, O_NONBLOCK), 0);
  EXPECT_TRUE(Holds([&] {
    ibv_async_event event{};
    return ibv_get_async_event(context, &event) != 0 && errno == EAGAIN;
  }));
}

// libibverbs closes the two descriptors in this order, while another thread may wait on the second.
TEST_F(Process, ClosingADeviceRaisesNoEvent) {
  EXPECT_TRUE(Holds([&] {
    SetUp();
    ibv_async_event event{};
    return close(context->cmd_fd) == 0 && ibv_get_async_event(context, &event) != 0;
  }));
}

TEST_F(Process, AnEventfdMayTakeTheNumberOfADescriptorThatLibcDidNotClose) {
  EXPECT_TRUE(Holds([&] {
    const int fd = context->async_fd;
    return syscall(SYS_dup3, eventfd(0, 0), fd, 0) == fd && write(fd, "12345678", 8) == 8;
  }));
}

TEST_F(Process, PrivilegeMayBeDroppedBeforeOrAfterClosingDescriptors) {
  EXPECT_TRUE(
      Holds([&] { return DropPrivilege() && close_range(3, ~0U, 0) == 0 && WorksAfresh(); }));
  EXPECT_TRUE(
      Holds([&] { return close_range(3, ~0U, 0) == 0 && DropPrivilege() && WorksAfresh(); }));
}

TEST_F(Process, AForkAfterDroppingPrivilegeNeedsConsentAndLeavesTheChildUndumpable) {
  EXPECT_TRUE(Holds([&] {
    return DropPrivilege() && Holds([&] { return ibv_alloc_pd(context) == nullptr; }) &&
           setenv("VERBSD_ALLOW_DUMPABLE", "1", 1) == 0 &&
           Holds([&] { return WorksAfresh() && prctl(PR_GET_DUMPABLE) == 0; });
  }));
}

TEST_F(Process, ForkingNeedsNoPreparation) {
  EXPECT_EQ(ibv_is_fork_initialized(), IBV_FORK_UNNEEDED);
}

TEST_F(Process, LibcsOwnWalksOfSysfsFindTheDevicesThatLibibverbsDoes) {
  int count = 0;
  ibv_free_device_list(ibv_get_device_list(&count));
  glob_t found{};
  ASSERT_EQ(glob("/sys/class/infiniband/*/ports/1/state", 0, nullptr, &found), 0);
  EXPECT_EQ(found.gl_pathc, count);
  globfree(&found);
  dirent** entries = nullptr;
  EXPECT_EQ(scandir("/sys/class/infiniband", &entries, nullptr, nullptr), count + 2);
  EXPECT_THAT(std::filesystem::canonical(context->device->ibdev_path),
              testing::HasSubstr("/devices/virtual/"));
}

}  // namespace
}  // namespace verbsd::api
