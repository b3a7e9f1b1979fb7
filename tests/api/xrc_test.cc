#include <fcntl.h>
#include <rdma/rdma_verbs.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <tuple>

#include "tests/harness/api/fixture.h"
#include "tests/harness/api/slow_file.h"

namespace verbsd::api {
namespace {

// What one process of a domain has.
struct Member {
  ibv_context* context = nullptr;
  ibv_xrcd* xrcd = nullptr;
  ibv_pd* pd = nullptr;
  ibv_cq* cq = nullptr;
  ibv_srq* srq = nullptr;
  uint32_t srq_number = 0;
  Buffer buffer;
  ibv_qp* target = nullptr;

  void PostReceive(size_t offset, size_t length) const {
    ibv_sge sge = buffer.sge(offset, length);
    ibv_recv_wr wr{.wr_id = offset, .sg_list = &sge, .num_sge = 1}, *bad = nullptr;
    EXPECT_EQ(ibv_post_srq_recv(srq, &wr, &bad), 0);
  }
};

// The initiator `a` is connected to the target `b`, which `first` has created.
class Xrc : public Verbs {
 protected:
  static constexpr size_t kSize = 16 * kPage;

  void SetUp() override {
    Verbs::SetUp();
    first = Equip(ibv_open_device(context->device));
    first.target = NewTarget(first);
    ConnectTo(first.target);
  }

  static ibv_xrcd* OpenDomain(ibv_context* in, int fd, int oflags = O_CREAT) {
    ibv_xrcd_init_attr attributes{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, oflags};
    return ibv_open_xrcd(in, &attributes);
  }

  Member Equip(ibv_context* in, ibv_xrcd* xrcd = nullptr) const {
    Member member{.context = in,
                  .xrcd = xrcd != nullptr ? xrcd : OpenDomain(in, domain_file),
                  .pd = ibv_alloc_pd(in),
                  .cq = ibv_create_cq(in, 256, nullptr, nullptr, 0)};
    ibv_srq_init_attr_ex shape{.attr = {.max_wr = 128, .max_sge = 1},
                               .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
                                            IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
                               .srq_type = IBV_SRQT_XRC,
                               .pd = member.pd,
                               .xrcd = member.xrcd,
                               .cq = member.cq};
    member.srq = ibv_create_srq_ex(in, &shape);
    EXPECT_EQ(ibv_get_srq_num(member.srq, &member.srq_number), 0);
    const std::span<uint8_t> bytes = Map(kSize);
    member.buffer = {bytes, ibv_reg_mr(member.pd, bytes.data(), kSize, kEveryAccess)};
    return member;
  }

  static ibv_qp* NewTarget(const Member& of) {
    ibv_qp_init_attr_ex shape{
        .qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = of.xrcd};
    return ibv_create_qp_ex(of.context, &shape);
  }

  static ibv_qp* OpenTarget(ibv_xrcd* xrcd, uint32_t number, ibv_qp_type type = IBV_QPT_XRC_RECV) {
    ibv_qp_open_attr attributes{
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = number,
        .xrcd = xrcd,
        .qp_type = type};
    return ibv_open_qp(xrcd->context, &attributes);
  }

  // Returns another context that has opened `b`. Contexts go to the least busy worker, so those on
  // the wrong one are left open.
  Member Join() const {
    for (int workers = 0; workers < 64; ++workers) {
      Member member = Equip(ibv_open_device(context->device));
      member.target = OpenTarget(member.xrcd, target_number);
      if (member.target != nullptr) return member;
      EXPECT_EQ(errno, EOPNOTSUPP);
    }
    ADD_FAILURE() << "no context could open the QP";
    return {};
  }

  // The attributes are those of RC, of which each half ignores some.
  void ConnectTo(ibv_qp* target, uint64_t send_ops_flags = 0) {
    a = NewEndpoint({.type = IBV_QPT_XRC_SEND, .send_ops_flags = send_ops_flags});
    b = {target};
    target_number = target->qp_num;
    MoveToRts(a, target_number, {});
    MoveToRts(b, a.qp->qp_num, {});
  }

  static ibv_send_wr For(const Member& member, ibv_wr_opcode opcode, size_t offset = 0) {
    ibv_send_wr wr = Rdma(opcode, member.buffer.address(offset), member.buffer.mr->rkey);
    wr.send_flags = IBV_SEND_SIGNALED;
    wr.qp_type.xrc.remote_srqn = member.srq_number;
    return wr;
  }

  void ExpectMessage(const Member& at, size_t offset, size_t length) const {
    const ibv_wc got = NextCompletion(at.cq);
    EXPECT_EQ(std::tuple(got.status, got.wr_id, got.byte_len, got.qp_num),
              std::tuple(IBV_WC_SUCCESS, offset, length, target_number));
    EXPECT_EQ(at.buffer.copy(offset, length), local.copy(offset, length));
  }

  void ExpectReachable(const Member& member, size_t offset = 0, size_t length = 3000) const {
    member.PostReceive(offset, length);
    EXPECT_EQ(Do(For(member, IBV_WR_SEND), {local.sge(offset, length)}), IBV_WC_SUCCESS);
    ExpectMessage(member, offset, length);
  }

  static std::optional<ibv_event_type> NextEventOf(const Member& member) {
    ibv_async_event event{};
    if (!IsReadable(member.context->async_fd, 10'000)) return std::nullopt;
    EXPECT_EQ(ibv_get_async_event(member.context, &event), 0);
    EXPECT_EQ(event.element.qp, member.target);
    ibv_ack_async_event(&event);
    return event.event_type;
  }

  const int domain_file = memfd_create("domain", MFD_CLOEXEC);
  Member first;
  uint32_t target_number = 0;
};

TEST_F(Xrc, EveryOperationUsesTheSrqThatItNames) {
  for (const Member& member : {Join(), Equip(first.context), first}) {
    ExpectReachable(member, 0, 10);
    ExpectReachable(member, 100, 20'000);

    member.PostReceive(0, 0);
    ibv_send_wr write = For(member, IBV_WR_RDMA_WRITE_WITH_IMM, 30'000);
    write.imm_data = 77;
    EXPECT_EQ(Do(write, {local.sge(1, 9000)}), IBV_WC_SUCCESS);
    EXPECT_EQ(NextCompletion(member.cq).imm_data, 77);
    EXPECT_EQ(member.buffer.copy(30'000, 9000), local.copy(1, 9000));

    EXPECT_EQ(Do(For(member, IBV_WR_RDMA_READ, 40'000), {local.sge(0, 9000)}), IBV_WC_SUCCESS);
    EXPECT_EQ(member.buffer.copy(40'000, 9000), local.copy(0, 9000));

    auto& word = reinterpret_cast<uint64_t&>(member.buffer.bytes[50'000]);
    word = 41;
    EXPECT_EQ(Do(For(member, IBV_WR_ATOMIC_FETCH_AND_ADD, 50'000), {local.sge(0, 8)}),
              IBV_WC_SUCCESS);
    EXPECT_EQ(std::pair(reinterpret_cast<uint64_t&>(local.bytes[0]), word), std::pair(41UL, 42UL));
  }
}

// A READ is answered after the requests behind it have taken the QP to another context.
TEST_F(Xrc, OneBurstAlternatesBetweenContexts) {
  constexpr size_t kRounds = 8, kLength = 3000, kRead = kSize / 2;
  const std::array members{first, Join()};
  for (size_t i = 0; i < kRounds; ++i) {
    const size_t offset = i * kLength;
    members[i % 2].PostReceive(offset, kLength);
    Post(a, For(members[i % 2], IBV_WR_RDMA_READ, kRead + offset), {remote.sge(offset, kLength)});
    Post(a, For(members[i % 2], IBV_WR_SEND), {local.sge(offset, kLength)});
  }
  for (size_t i = 0; i < kRounds; ++i) {
    const size_t offset = i * kLength;
    for (int wr = 0; wr < 2; ++wr) ASSERT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
    ExpectMessage(members[i % 2], offset, kLength);
    EXPECT_EQ(remote.copy(offset, kLength), members[i % 2].buffer.copy(kRead + offset, kLength));
  }
}

TEST_F(Xrc, TheBuildersNameAnSrq) {
  ConnectTo(NewTarget(first), IBV_QP_EX_WITH_SEND);
  first.PostReceive(0, 100);
  ibv_qp_ex* qp = ibv_qp_to_qp_ex(a.qp);
  ibv_wr_start(qp);
  ibv_wr_send(qp);
  ibv_wr_set_xrc_srqn(qp, first.srq_number);
  ibv_wr_set_inline_data(qp, local.bytes.data(), 100);
  ASSERT_EQ(ibv_wr_complete(qp), 0);
  ExpectMessage(first, 0, 100);
}

TEST_F(Xrc, AnSrqOfAnotherDomainFailsBothQpsAndEveryHandleHearsOfIt) {
  const Member second = Join();
  const Member stranger = Equip(first.context, OpenDomain(first.context, -1));
  stranger.PostReceive(0, 100);
  EXPECT_EQ(Do(For(stranger, IBV_WR_SEND), {local.sge(0, 100)}), IBV_WC_REM_INV_REQ_ERR);
  for (const Member& member : {first, second}) {
    EXPECT_EQ(NextEventOf(member), IBV_EVENT_QP_LAST_WQE_REACHED);
    EXPECT_EQ(NextEventOf(member), IBV_EVENT_QP_REQ_ERR);
    EXPECT_EQ(StateOf({member.target}), IBV_QPS_ERR);
    EXPECT_EQ(ibv_destroy_qp(member.target), 0);
  }
}

TEST_F(Xrc, AKeyMustBeOfTheSrqsPd) {
  ibv_send_wr wr = For(Equip(first.context), IBV_WR_RDMA_WRITE);
  wr.qp_type.xrc.remote_srqn = first.srq_number;
  EXPECT_EQ(Do(wr, {local.sge(0, 100)}), IBV_WC_REM_ACCESS_ERR);
}

TEST_F(Xrc, ATargetLastsUntilItsLastHandleGoes) {
  const Member second = Join(), third = Join();
  ExpectReachable(first);
  ASSERT_EQ(ibv_close_device(first.context), 0);
  ExpectReachable(second);
  ASSERT_EQ(ibv_destroy_qp(second.target), 0);
  ExpectReachable(second, 5000);
  ASSERT_EQ(ibv_destroy_srq(second.srq), 0);
  ExpectReachable(third);
  ASSERT_EQ(ibv_destroy_qp(third.target), 0);
  EXPECT_EQ(OpenTarget(third.xrcd, target_number), nullptr);
  EXPECT_EQ(errno, EINVAL);
}

TEST_F(Xrc, AnotherProcessReceivesAndItsDeathLeavesTheTargetWorking) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t child = fork();
  if (child == 0) {
    const Member member = Join();
    member.PostReceive(0, 9000);
    EXPECT_EQ(write(ends[1], &member.srq_number, sizeof(uint32_t)), sizeof(uint32_t));
    ExpectMessage(member, 0, 9000);
    _exit(HasFailure() ? 1 : 0);
  }
  close(ends[1]);
  ibv_send_wr wr{.opcode = IBV_WR_SEND};
  ASSERT_EQ(read(ends[0], &wr.qp_type.xrc.remote_srqn, sizeof(uint32_t)), sizeof(uint32_t));
  EXPECT_EQ(Do(wr, {local.sge(0, 9000)}), IBV_WC_SUCCESS);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  ExpectReachable(first);
}

TEST_F(Xrc, ADomainLastsWhileItIsOpenAndRefusalsAreThoseOfLinux) {
  const auto error_of = [](const void* object) { return object == nullptr ? errno : 0; };
  const int file = memfd_create("another", MFD_CLOEXEC);
  EXPECT_EQ(error_of(OpenDomain(context, file, 0)), EAGAIN);
  ibv_xrcd* created = OpenDomain(context, file, O_CREAT | O_EXCL);
  EXPECT_EQ(error_of(OpenDomain(context, file, O_CREAT | O_EXCL)), EINVAL);
  ibv_xrcd* opened = OpenDomain(first.context, file, 0);
  EXPECT_EQ(error_of(OpenTarget(opened, target_number)), EINVAL);
  for (ibv_xrcd* xrcd : {created, opened}) EXPECT_EQ(ibv_close_xrcd(xrcd), 0);
  EXPECT_EQ(error_of(OpenDomain(context, file, 0)), EAGAIN);
  close(file);
  EXPECT_EQ(error_of(OpenDomain(context, file)), EBADF);

  EXPECT_EQ(error_of(OpenTarget(first.xrcd, target_number, IBV_QPT_RC)), EINVAL);
  pd = first.pd;
  context = first.context;
  EXPECT_EQ(error_of(NewEndpoint({.srq = first.srq}).qp), EINVAL);
  EXPECT_EQ(Post(b, {.opcode = IBV_WR_SEND}, {}), EINVAL);
  for (const Endpoint& end : {a, b}) EXPECT_EQ(PostReceive(end, {}), EINVAL);

  EXPECT_EQ(ibv_destroy_qp(b.qp), 0);
  EXPECT_EQ(ibv_close_xrcd(first.xrcd), EBUSY);
  EXPECT_EQ(ibv_destroy_cq(first.cq), EBUSY);
  ibv_srq_attr larger{.max_wr = 512};
  EXPECT_EQ(ibv_modify_srq(first.srq, &larger, IBV_SRQ_MAX_WR), 0);
  EXPECT_EQ(ibv_destroy_srq(first.srq), 0);
  EXPECT_EQ(ibv_close_xrcd(first.xrcd), 0);
}

// tests/e2e/test_xrc.py runs these.
class StalledXrc : public Xrc {
 protected:
  void SetUp() override {
    Xrc::SetUp();
    slow = Join();
    slow.buffer = {file.bytes(),
                   ibv_reg_mr(slow.pd, file.bytes().data(), SlowFile::kSize, kEveryAccess)};
  }

  // Sends `first` a message, behind a WR that keeps the daemon waiting for the file.
  void BeginBehind(const ibv_send_wr& wr, uint32_t length) {
    first.PostReceive(0, 3000);
    file.Hang();
    Post(a, wr, {remote.sge(0, length)});
    Post(a, For(first, IBV_WR_SEND), {local.sge(0, 3000)});
    EXPECT_TRUE(Eventually([&] { return file.has_waiting_request(); }));
    ibv_wc completion{};
    EXPECT_EQ(ibv_poll_cq(a.cq, 1, &completion), 0);
  }

  SlowFile file;
  Member slow;
};

TEST_F(StalledXrc, RequestsForOtherSrqsWaitTheirTurn) {
  for (const ibv_wr_opcode opcode :
       {IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ, IBV_WR_ATOMIC_FETCH_AND_ADD}) {
    const uint32_t length = opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? 8 : 3000;
    BeginBehind(For(slow, opcode), length);
    file.Answer(20);
    for (int wr = 0; wr < 2; ++wr) EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
    ExpectMessage(first, 0, 3000);
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) continue;
    EXPECT_EQ(slow.buffer.copy(0, length), remote.copy(0, length));
  }
}

TEST_F(StalledXrc, TheTargetGoesOnWhenTheStalledContextCloses) {
  BeginBehind(For(slow, IBV_WR_RDMA_WRITE), 3000);
  file.Answer(100);
  ibv_close_device(slow.context);
  ExpectMessage(first, 0, 3000);
}

class XrcThroughCm : public Verbs {
 protected:
  rdma_cm_id* Next(rdma_cm_event_type type) const {
    rdma_cm_event* event = nullptr;
    rdma_get_cm_event(channel, &event);
    EXPECT_EQ(event->event, type);
    rdma_cm_id* id = event->id;
    rdma_ack_cm_event(event);
    return id;
  }

  // Only rdma_create_ep lets a program choose an id's type of QP.
  rdma_cm_id* NewId(ibv_qp_type type, sockaddr* local_address, sockaddr* peer) const {
    rdma_addrinfo where{.ai_flags = peer == nullptr ? RAI_PASSIVE : 0,
                        .ai_family = AF_INET,
                        .ai_qp_type = type,
                        .ai_port_space = RDMA_PS_IB,
                        .ai_src_len = peer == nullptr ? socklen_t{sizeof(sockaddr_in)} : 0,
                        .ai_dst_len = peer == nullptr ? 0 : socklen_t{sizeof(sockaddr_in)},
                        .ai_src_addr = local_address,
                        .ai_dst_addr = peer};
    rdma_cm_id* id = nullptr;
    EXPECT_EQ(rdma_create_ep(&id, &where, nullptr, nullptr), 0);
    EXPECT_EQ(rdma_migrate_id(id, channel), 0);
    return id;
  }

  rdma_event_channel* channel = rdma_create_event_channel();
};

TEST_F(XrcThroughCm, ASendReachesThePassiveSidesSrq) {
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  rdma_cm_id* listener = NewId(IBV_QPT_XRC_RECV, reinterpret_cast<sockaddr*>(&loopback), nullptr);
  ASSERT_EQ(rdma_listen(listener, 1), 0);
  rdma_cm_id* active = NewId(IBV_QPT_XRC_SEND, nullptr, rdma_get_local_addr(listener));
  ibv_qp_init_attr shape{.cap = {.max_send_wr = 4, .max_send_sge = 1}, .qp_type = IBV_QPT_XRC_SEND};
  ASSERT_EQ(rdma_create_qp(active, nullptr, &shape), 0);
  ASSERT_EQ(rdma_connect(active, nullptr), 0);
  rdma_cm_id* passive = Next(RDMA_CM_EVENT_CONNECT_REQUEST);
  ibv_srq_init_attr srq_shape{.attr = {.max_wr = 4, .max_sge = 1}};
  ASSERT_EQ(rdma_create_srq(passive, nullptr, &srq_shape), 0);
  shape = {.qp_type = IBV_QPT_XRC_RECV};
  ASSERT_EQ(rdma_create_qp(passive, nullptr, &shape), 0);
  ASSERT_EQ(rdma_accept(passive, nullptr), 0);
  for (int end = 0; end < 2; ++end) Next(RDMA_CM_EVENT_ESTABLISHED);

  pd = active->pd;
  local = NewBuffer(kPage);
  pd = passive->srq->pd;
  const Member member{.srq = passive->srq, .buffer = NewBuffer(kPage)};
  member.PostReceive(0, kPage);
  ibv_send_wr wr{.opcode = IBV_WR_SEND};
  ASSERT_EQ(ibv_get_srq_num(passive->srq, &wr.qp_type.xrc.remote_srqn), 0);
  a = {active->qp, active->send_cq};
  EXPECT_EQ(Do(wr, {local.sge(0, kPage)}), IBV_WC_SUCCESS);
  EXPECT_EQ(NextCompletion(passive->recv_cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(member.buffer.copy(0, kPage), local.copy(0, kPage));
  EXPECT_EQ(rdma_disconnect(active), 0);
  Next(RDMA_CM_EVENT_DISCONNECTED);
}

}  // namespace
}  // namespace verbsd::api
