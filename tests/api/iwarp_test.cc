#include <sys/wait.h>

#include "tests/harness/api/fixture.h"

// Where an iWARP device must differ from a RoCE one.
namespace verbsd::api {
namespace {

class Iwarp : public Verbs {
 protected:
  rdma_cm_event_type NextCmEvent() const {
    rdma_cm_event* event = nullptr;
    if (!IsReadable(id_of_a->channel->fd, 20'000)) return RDMA_CM_EVENT_TIMEWAIT_EXIT;
    rdma_get_cm_event(id_of_a->channel, &event);
    const rdma_cm_event_type type = event->event;
    rdma_ack_cm_event(event);
    return type;
  }

  void ExpectBothDisconnected() const {
    for (const Endpoint& end : {a, b}) {
      EXPECT_EQ(NextCmEvent(), RDMA_CM_EVENT_DISCONNECTED);
      EXPECT_TRUE(Eventually([&] { return StateOf(end) == IBV_QPS_ERR; }));
    }
  }
};

TEST_F(Iwarp, OffersOnlyWhatItHas) {
  EXPECT_EQ(NewEndpoint({.type = IBV_QPT_UD}).qp, nullptr);
  EXPECT_EQ(NewEndpoint({.type = IBV_QPT_UC}).qp, nullptr);
  ibv_ah_attr address = AddressOfSelf();
  EXPECT_EQ(ibv_create_ah(pd, &address), nullptr);
  EXPECT_EQ(MoveTo(NewEndpoint({}), IBV_QPS_RTS), EINVAL);
  Connect();
  EXPECT_EQ(Post(a, {.opcode = IBV_WR_SEND_WITH_IMM}, {}), EINVAL);
  EXPECT_EQ(Post(a, {.opcode = IBV_WR_ATOMIC_WRITE}, {}), EINVAL);
}

TEST_F(Iwarp, ExtensionsWorkExactlyWhenTheyAreAdvertised) {
  ibv_device_attr device{};
  ASSERT_EQ(ibv_query_device(context, &device), 0);
  RecordProperty("atomic_cap", device.atomic_cap);
  const int expected = device.atomic_cap == IBV_ATOMIC_NONE ? EINVAL : 0;
  Connect();
  PostReceive(b, {});
  for (const auto opcode : {IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_RDMA_WRITE_WITH_IMM}) {
    EXPECT_EQ(Post(a, Rdma(opcode, remote.address(), remote.mr->rkey), {local.sge(0, 8)}),
              expected);
  }
  EXPECT_EQ(Do({.opcode = IBV_WR_RDMA_WRITE}, {}), IBV_WC_SUCCESS);
}

TEST_F(Iwarp, ABadReadCompletesWithTheCause) {
  Connect();
  EXPECT_EQ(Do(Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey ^ 1), {local.sge(0, 8)}),
            IBV_WC_REM_ACCESS_ERR);
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_ACCESS_ERR);
  ExpectBothDisconnected();
  EXPECT_EQ(NextEvent(0), std::nullopt);
}

TEST_F(Iwarp, AShortReceiveFailsBothEnds) {
  Connect();
  PostReceive(b, {remote.sge(0, 10)});
  EXPECT_EQ(Do({.opcode = IBV_WR_SEND}, {local.sge(0, 11)}), IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_LOC_LEN_ERR);
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_REQ_ERR);
  ExpectBothDisconnected();
}

TEST_F(Iwarp, ASendWaitsForItsReceiveButNotForEver) {
  Connect();
  Post(a, {.opcode = IBV_WR_SEND}, {});
  usleep(20'000);
  PostReceive(b, {});
  EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
  Post(a, {.opcode = IBV_WR_SEND}, {});
  for (int end = 0; end < 2; ++end) EXPECT_EQ(NextEvent(), IBV_EVENT_QP_REQ_ERR);
  ExpectBothDisconnected();
}

TEST_F(Iwarp, DisconnectingDeliversWhatWasSentThenFlushes) {
  Connect();
  for (const Endpoint& end : {a, b, b}) PostReceive(end, {remote.sge(0, 64 * kPage)});
  Post(a, {.opcode = IBV_WR_SEND}, {local.sge(0, 64 * kPage)});
  ASSERT_EQ(rdma_disconnect(id_of_a), 0);
  ExpectBothDisconnected();
  EXPECT_EQ(NextCompletion(b.cq).byte_len, 64 * kPage);
  for (const Endpoint& end : {a, b}) EXPECT_EQ(NextCompletion(end.cq).status, IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(NextEvent(0), std::nullopt);
  EXPECT_EQ(rdma_disconnect(id_of_a), 0);
}

TEST_F(Iwarp, EveryWayOutOfRtsDisconnects) {
  for (const ibv_qp_state state : {IBV_QPS_SQD, IBV_QPS_SQE, IBV_QPS_ERR, IBV_QPS_RESET}) {
    Connect();
    ASSERT_EQ(MoveTo(a, state), 0);
    for (int end = 0; end < 2; ++end) EXPECT_EQ(NextCmEvent(), RDMA_CM_EVENT_DISCONNECTED);
    EXPECT_EQ(StateOf(b), IBV_QPS_ERR);
    EXPECT_EQ(MoveTo(b, IBV_QPS_INIT), EINVAL) << "only a reset leads out of it";
  }
}

TEST_F(Iwarp, AProcessCannotConnectAnothersQp) {
  const uint32_t parents = NewEndpoint({}).qp->qp_num;
  const pid_t child = fork();
  if (child == 0) {
    rdma_addrinfo* target = nullptr;
    rdma_cm_id* id = nullptr;
    rdma_conn_param parameters{.qp_num = parents};
    _exit(rdma_getaddrinfo("127.0.0.1", "7000", nullptr, &target) == 0 &&
                  rdma_create_ep(&id, target, nullptr, nullptr) == 0 &&
                  rdma_connect(id, &parameters) != 0
              ? errno
              : 0);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), EINVAL);
}

}  // namespace
}  // namespace verbsd::api
