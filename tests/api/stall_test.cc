#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "tests/harness/api/fixture.h"
#include "tests/harness/api/slow_file.h"
#include "tests/harness/splice.h"
#include "verbs_shim/abi/runtime_dir.h"
#include "verbs_shim/abi/socket.h"

// The kernel keeps the daemon waiting for one program. That program must only be delayed, and
// another on the same worker must not notice. tests/e2e/test_stalls.py runs these.
namespace verbsd::api {
namespace {

// Another process, which uses the device from start to finish whenever it is asked to.
class Bystander {
 public:
  Bystander() {
    std::array<int, 2> ends{};
    socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data());
    child_ = fork();
    socket_ = ends[child_ == 0];
    close(ends[child_ != 0]);
    if (child_ != 0) return;
    for (char ok = 0; read(socket_, &ok, 1) == 1; send(socket_, &ok, 1, 0)) {
      Program().TestBody();
      ok = testing::Test::HasFailure() ? 0 : 1;
    }
    _exit(0);
  }
  Bystander(Bystander&&) = delete;
  ~Bystander() {
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
  }

  bool IsServed() const {
    char ok = 0;
    return send(socket_, &ok, 1, 0) == 1 && IsReadable(socket_, 10'000) &&
           read(socket_, &ok, 1) == 1 && ok == 1;
  }

 private:
  // It fills every buffer that the worker's clients share, and uses the first word of a page.
  struct Program : Verbs {
    void TestBody() override {
      SetUp();
      Connect();
      const size_t size = local.bytes.size();
      EXPECT_EQ(
          Do(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), {local.sge(0, size)}),
          IBV_WC_SUCCESS);
      EXPECT_TRUE(std::ranges::equal(local.bytes, remote.bytes));
      const uint64_t word = remote.address(kPage - remote.address() % kPage);
      EXPECT_EQ(Do(Rdma(IBV_WR_ATOMIC_FETCH_AND_ADD, word, remote.mr->rkey), {local.sge(0, 8)}),
                IBV_WC_SUCCESS);
      TearDown();
    }
  };

  pid_t child_;
  int socket_;
};

std::vector<uint8_t> FileContent(size_t size) {
  std::vector<uint8_t> content(size);
  for (size_t i = 0; i < size; ++i) content[i] = SlowFile::ByteAt(i);
  return content;
}

// On RoCE, `b` is in a context of its own, so that a stall holds back only one of the two QPs. RC
// has no ACK timeout here, so it must lose nothing.
class Stall : public Verbs {
 protected:
  static constexpr size_t kLong = 200'000;

  void SetUp() override {
    Verbs::SetUp();
    pd_of_b = is_iwarp() ? pd : ibv_alloc_pd(ibv_open_device(context->device));
    remote = Register(pd_of_b, remote.bytes);
    slow_of_a = Register(pd, file.bytes());
    slow_of_b = Register(pd_of_b, file.bytes());
    ConnectApart({});
  }

  static Buffer Register(ibv_pd* in, std::span<uint8_t> bytes, int access = kEveryAccess) {
    return {bytes, ibv_reg_mr(in, bytes.data(), bytes.size(), access)};
  }

  void ConnectApart(Options options, uint8_t timeout = 0) {
    if (is_iwarp()) return Connect();
    options.timeout = timeout;
    a = NewEndpoint(options);
    ibv_pd* pd_of_a = std::exchange(pd, pd_of_b);
    context = pd->context;
    b = NewEndpoint(options);
    pd = pd_of_a;
    context = pd->context;
    MoveToRts(a, b.qp->qp_num, options);
    MoveToRts(b, a.qp->qp_num, options);
  }

  // Posts a signalled WR that needs the file, and returns once the daemon is waiting for that.
  void Begin(ibv_send_wr wr, ibv_sge sge) {
    file.Hang();
    wr.send_flags |= IBV_SEND_SIGNALED;
    EXPECT_EQ(Post(a, wr, {sge}), 0);
    EXPECT_TRUE(Eventually([&] { return file.has_waiting_request(); }));
    EXPECT_TRUE(bystander.IsServed());
  }

  static bool HasNoCompletion(const Endpoint& end) {
    ibv_wc completion;
    return ibv_poll_cq(end.cq, 1, &completion) == 0;
  }

  // Lets the file answer, and waits for the WR and all that it does at the peer.
  void Finish() {
    file.Answer();
    EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
    if (is_iwarp()) {
      EXPECT_EQ(Do({.opcode = IBV_WR_RDMA_READ}, {}), IBV_WC_SUCCESS);
    }
  }

  ibv_send_wr Datagram() const {
    ibv_ah_attr address = AddressOfSelf();
    ibv_send_wr wr{.opcode = IBV_WR_SEND};
    wr.wr.ud = {ibv_create_ah(pd, &address), b.qp->qp_num, kQkey};
    return wr;
  }

  Bystander bystander;
  SlowFile file;
  ibv_pd* pd_of_b = nullptr;
  Buffer slow_of_a, slow_of_b;
};

TEST_F(Stall, AtTheSourceOfASendOrWrite) {
  for (const size_t size : {size_t{64}, kLong}) {
    std::ranges::fill(remote.bytes, 0);
    Begin(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), slow_of_a.sge(0, size));
    Finish();
    EXPECT_EQ(remote.copy(0, size), FileContent(size));

    std::ranges::fill(remote.bytes, 0);
    ASSERT_EQ(PostReceive(b, {remote.sge(0, size)}), 0);
    Begin({.opcode = IBV_WR_SEND}, slow_of_a.sge(0, size));
    Finish();
    EXPECT_EQ(NextCompletion(b.cq).byte_len, size);
    EXPECT_EQ(remote.copy(0, size), FileContent(size));
  }
}

TEST_F(Stall, AtTheTargetOfAWriteHoldsBackItsAcknowledgement) {
  const Buffer on_demand = Register(pd_of_b, file.bytes(), kEveryAccess | IBV_ACCESS_ON_DEMAND);
  for (const Buffer& target : {slow_of_b, on_demand}) {
    for (const size_t size : {size_t{64}, kLong}) {
      Begin(Rdma(IBV_WR_RDMA_WRITE, target.address(), target.mr->rkey), local.sge(0, size));
      EXPECT_TRUE(is_iwarp() || HasNoCompletion(a));
      Finish();
      EXPECT_EQ(target.copy(0, size), local.copy(0, size));
    }
  }
}

TEST_F(Stall, AtAReceiveHoldsBackItsCompletion) {
  for (const size_t size : {size_t{2000}, kLong}) {
    ASSERT_EQ(PostReceive(b, {slow_of_b.sge(0, size)}), 0);
    Begin({.opcode = IBV_WR_SEND}, local.sge(0, size));
    EXPECT_TRUE(is_iwarp() || HasNoCompletion(b));
    Finish();
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
    EXPECT_EQ(slow_of_b.copy(0, size), local.copy(0, size));
  }
}

TEST_F(Stall, AtAShortMessageThatTheDaemonPlacesKeepsALaterWriteBehindIt) {
  ASSERT_EQ(PostReceive(b, {slow_of_b.sge(0, 64)}), 0);
  Begin({.opcode = IBV_WR_SEND}, local.sge(0, 64));
  ibv_send_wr write = Rdma(IBV_WR_RDMA_WRITE, slow_of_b.address(32), slow_of_b.mr->rkey);
  write.send_flags = IBV_SEND_SIGNALED;
  ASSERT_EQ(Post(a, write, {local.sge(1000, 32)}), 0);
  file.Answer();
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
  Finish();
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(slow_of_b.copy(0, 32), local.copy(0, 32));
  EXPECT_EQ(slow_of_b.copy(32, 32), local.copy(1000, 32));
}

TEST_F(Stall, AtEitherEndOfARead) {
  for (const size_t size : {size_t{64}, kLong}) {
    std::ranges::fill(local.bytes, 0);
    Begin(Rdma(IBV_WR_RDMA_READ, slow_of_b.address(), slow_of_b.mr->rkey), local.sge(0, size));
    Finish();
    EXPECT_EQ(local.copy(0, size), FileContent(size));

    Begin(Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey), slow_of_a.sge(0, size));
    EXPECT_TRUE(HasNoCompletion(a));
    Finish();
    EXPECT_EQ(slow_of_a.copy(0, size), remote.copy(0, size));
  }
}

TEST_F(Stall, AtAnAtomicExecutesItOnce) {
  Begin(Rdma(IBV_WR_ATOMIC_FETCH_AND_ADD, slow_of_b.address(), slow_of_b.mr->rkey),
        local.sge(0, 8));
  Finish();
  std::vector<uint8_t> word = FileContent(8);
  EXPECT_EQ(local.copy(0, 8), word);
  ++word.front();
  EXPECT_EQ(slow_of_b.copy(0, 8), word);
}

TEST_F(Stall, OfAWriteDelaysDeregistration) {
  Begin(Rdma(IBV_WR_RDMA_WRITE, slow_of_b.address(), slow_of_b.mr->rkey), local.sge(0, 64));
  file.Answer(/*delay_ms=*/100);
  EXPECT_EQ(ibv_dereg_mr(slow_of_b.mr), 0);
  EXPECT_FALSE(file.has_waiting_request());
  EXPECT_EQ(slow_of_b.copy(0, 64), local.copy(0, 64));
}

TEST_F(Stall, OfAWriteDelaysClosingTheDevice) {
  Begin(Rdma(IBV_WR_RDMA_WRITE, slow_of_b.address(), slow_of_b.mr->rkey), local.sge(0, 64));
  file.Answer(/*delay_ms=*/100);
  if (is_iwarp()) context = nullptr;
  EXPECT_EQ(ibv_close_device(pd_of_b->context), 0);
  EXPECT_FALSE(file.has_waiting_request());
}

TEST_F(Stall, AtTheSourceOfALastSendDelaysTheEndOfItsConnection) {
  ASSERT_EQ(PostReceive(b, {remote.sge(0, 2000)}), 0);
  Begin({.opcode = IBV_WR_SEND}, slow_of_a.sge(0, 2000));
  file.Answer(/*delay_ms=*/100);
  EXPECT_EQ(is_iwarp() ? rdma_destroy_id(id_of_a) : ibv_destroy_qp(a.qp), 0);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  EXPECT_EQ(remote.copy(0, 2000), FileContent(2000));
}

TEST_F(Stall, ThatEndsInAFaultGivesNoGoodCompletion) {
  ASSERT_EQ(PostReceive(b, {slow_of_b.sge(0, 2000)}), 0);
  Begin({.opcode = IBV_WR_SEND}, local.sge(0, 2000));
  file.Answer(0, EIO);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(StateOf(b), IBV_QPS_ERR);
}

TEST_F(Stall, OfADescriptorThatIsSentToTheDaemonDelaysOnlyItsRefusal) {
  const int control = abi::Connect(std::getenv("VERBSD_RUNTIME_DIR"));
  file.Hang();
  ASSERT_TRUE(abi::SendMessage(control, abi::Request{.call = abi::Call::kOpenDevice}, {},
                               std::array{file.fd()}));
  ASSERT_TRUE(Eventually([&] { return file.has_waiting_request(); }));
  EXPECT_TRUE(bystander.IsServed());
  EXPECT_FALSE(IsReadable(control, 0));
  file.Answer();
  ASSERT_TRUE(IsReadable(control, 10'000));
  abi::Reply reply;
  ASSERT_EQ(recv(control, &reply, sizeof reply, 0), sizeof reply);
  EXPECT_EQ(reply.error, EINVAL);
}

TEST_F(Stall, OfASplicedEventChannelLosesNoEvent) {
  ibv_comp_channel* channel = ibv_create_comp_channel(context);
  const auto raise_event = [&] {
    const Endpoint end = NewEndpoint({.cq = ibv_create_cq(context, 4, nullptr, channel, 0)});
    EXPECT_EQ(MoveTo(end, IBV_QPS_ERR), 0);
    ibv_req_notify_cq(end.cq, 0);
    PostReceive(end, {});
    NextCompletion(end.cq);
    EXPECT_EQ(ibv_destroy_qp(end.qp), 0);
    return end.cq;
  };
  const auto next_event = [&] {
    ibv_cq* cq = nullptr;
    void* unused = nullptr;
    if (IsReadable(channel->fd, 10'000)) ibv_get_cq_event(channel, &cq, &unused);
    return cq;
  };

  // The worker meets the lock first, and then the control thread does.
  for (const bool worker_first : {true, false}) {
    raise_event();  // The splice takes this one.
    ibv_cq* doomed = raise_event();
    std::vector<ibv_cq*> expected{raise_event()};
    const Splice splice(channel->fd);
    for (int i = 0; worker_first && i < 2; ++i) expected.push_back(raise_event());
    std::jthread destroyer([&] { EXPECT_EQ(ibv_destroy_cq(doomed), 0); });
    EXPECT_TRUE(bystander.IsServed());
    splice.End();
    destroyer.join();
    for (ibv_cq* cq : expected) EXPECT_EQ(next_event(), cq);
    EXPECT_FALSE(IsReadable(channel->fd, 0));
  }
}

using RoceStall = Stall;

TEST_F(RoceStall, AtTheTargetOfAWriteIsNotCutShortByTheWritersCommands) {
  Begin(Rdma(IBV_WR_RDMA_WRITE, slow_of_b.address(), slow_of_b.mr->rkey), local.sge(0, 64));
  ibv_qp_attr change{.min_rnr_timer = 5};
  EXPECT_EQ(ibv_modify_qp(a.qp, &change, IBV_QP_MIN_RNR_TIMER), 0);
  EXPECT_TRUE(HasNoCompletion(a));
  Finish();
  EXPECT_EQ(slow_of_b.copy(0, 64), local.copy(0, 64));
}

TEST_F(RoceStall, ThatEndsInAFaultIsNotAcknowledgedOnceTheQpIsDestroyed) {
  ConnectApart({}, /*timeout=*/15);
  ASSERT_EQ(PostReceive(b, {slow_of_b.sge(0, 2000)}), 0);
  Begin({.opcode = IBV_WR_SEND}, local.sge(0, 2000));
  file.Answer(0, EIO);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_PROT_ERR);
  EXPECT_EQ(ibv_destroy_qp(b.qp), 0);
  EXPECT_NE(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
}

TEST_F(RoceStall, OfAnUnreliableSenderLosesNothing) {
  for (const ibv_qp_type type : {IBV_QPT_UC, IBV_QPT_UD}) {
    ConnectApart({.type = type});
    const size_t grh = type == IBV_QPT_UD ? sizeof(ibv_grh) : 0;
    std::ranges::fill(remote.bytes, 0);
    ASSERT_EQ(PostReceive(b, {remote.sge(0, kPage)}), 0);
    Begin(Datagram(), slow_of_a.sge(0, 1000));
    Finish();
    EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
    EXPECT_EQ(remote.copy(grh, 1000), FileContent(1000));
  }
}

TEST_F(RoceStall, OfAReceiverKeepsItsFirstDatagramsAndDropsAFlood) {
  constexpr int kKept = 50;
  ConnectApart({.type = IBV_QPT_UD});
  const ibv_send_wr send = Datagram();
  for (int i = 0; i < kKept; ++i) ASSERT_EQ(PostReceive(b, {slow_of_b.sge(i * kPage, kPage)}), 0);
  Begin(send, local.sge(0, 2000));
  ASSERT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
  for (size_t i = 1; i < 600; ++i) ASSERT_EQ(Do(send, {local.sge(i, 4000)}), IBV_WC_SUCCESS);
  file.Answer();
  for (size_t i = 0; i < kKept; ++i) {
    ASSERT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
    ASSERT_EQ(slow_of_b.copy(i * kPage + sizeof(ibv_grh), 2000), local.copy(i, 2000));
  }
}

// With packets, a peer that is silent may be sent only part of a message.
using RoceDirectStall = Stall;

TEST_F(RoceDirectStall, AtTheTargetOfAWriteDoesNotLoseTheLastSendBehindIt) {
  for (const bool deregisters : {true, false}) {
    const Buffer source = NewBuffer(2000);
    ASSERT_EQ(PostReceive(b, {remote.sge(0, 2000)}), 0);
    Begin(Rdma(IBV_WR_RDMA_WRITE, slow_of_b.address(), slow_of_b.mr->rkey), local.sge(0, 64));
    ASSERT_EQ(Post(a, {.opcode = IBV_WR_SEND}, {source.sge(0, 2000)}), 0);
    file.Answer(/*delay_ms=*/100);
    EXPECT_EQ(deregisters ? ibv_dereg_mr(source.mr) : ibv_destroy_qp(a.qp), 0);
    ASSERT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
    EXPECT_EQ(remote.copy(0, 2000), source.copy(0, 2000));
  }
}

}  // namespace
}  // namespace verbsd::api
