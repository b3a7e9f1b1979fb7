#include <fcntl.h>

#include <chrono>
#include <cstdio>
#include <numeric>
#include <set>

#include "tests/harness/api/fixture.h"

// Each case first shows that a fault which is aimed elsewhere does nothing. They need a daemon of
// their own with one worker, and the path of verbsctl in VERBSCTL.
namespace verbsd::api {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;

constexpr const char* kElsewhere = ",peer=192.0.2.99";
constexpr const char* kAnotherProcess = ",pid=1";

std::string Verbsctl(const std::string& words) {
  FILE* pipe = popen(("\"$VERBSCTL\" " + words).c_str(), "r");
  std::string output(256, '\0');
  output.resize(std::fread(output.data(), 1, output.size(), pipe));
  EXPECT_EQ(pclose(pipe), 0) << words;
  return output;
}

class Faults : public Verbs {
 protected:
  void TearDown() override {
    Clear();
    Verbs::TearDown();
  }

  static void Inject(const std::string& spec) { Verbsctl("fault add " + spec); }
  static void Clear() { Verbsctl("fault clear"); }
  static std::string AimedAt(const Endpoint& end) {
    return ",qp=" + std::to_string(end.qp->qp_num);
  }
  static uint64_t Counter(const std::string& name) {
    return std::stoull(
        Verbsctl("counters \"$VERBSD_DEVICES\" | awk '$1 == \"" + name + "\" { print $2 }'"));
  }

  ibv_wc_status Read() const {
    return Finish(Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey), local.sge(0, 8));
  }
  ibv_wc_status Write() const {
    return Finish(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), local.sge(0, 8));
  }
  ibv_wc_status Finish(ibv_send_wr wr, const ibv_sge& sge) const {
    wr.send_flags = IBV_SEND_SIGNALED;
    EXPECT_EQ(Post(a, wr, {sge}), 0);
    return NextCompletion(a.cq).status;
  }
  void PostRead() const {
    ibv_send_wr read = Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey);
    read.send_flags = IBV_SEND_SIGNALED;
    EXPECT_EQ(Post(a, read, {local.sge(0, 8)}), 0);
  }

  // Each round moves new bytes by WRITE, READ and SEND, and checks them.
  void MoveCheckedData(int rounds) {
    constexpr size_t kSize = 5000;
    for (int round = 0; round < rounds && !HasFailure(); ++round) {
      std::iota(local.bytes.begin(), local.bytes.begin() + kSize, ++pattern_);
      PostReceive(b, {remote.sge(kSize, kSize)});
      EXPECT_EQ(
          Finish(Rdma(IBV_WR_RDMA_WRITE, remote.address(), remote.mr->rkey), local.sge(0, kSize)),
          IBV_WC_SUCCESS);
      EXPECT_EQ(Finish(Rdma(IBV_WR_RDMA_READ, remote.address(), remote.mr->rkey),
                       local.sge(kSize, kSize)),
                IBV_WC_SUCCESS);
      EXPECT_EQ(Finish({.opcode = IBV_WR_SEND}, local.sge(kSize, kSize)), IBV_WC_SUCCESS);
      EXPECT_EQ(NextCompletion(b.cq).status, IBV_WC_SUCCESS);
      EXPECT_EQ(remote.copy(kSize, kSize), local.copy(0, kSize));
    }
  }

  ibv_port_state PortState() const {
    ibv_port_attr port{};
    EXPECT_EQ(ibv_query_port(context, 1, &port), 0);
    return port.state;
  }

 private:
  uint8_t pattern_ = 0;
};

struct Impairment {
  const char* name;
  const char* spec;
  const char* counter;
  std::chrono::milliseconds at_least{};  // For ten rounds.
};

class Impaired : public Faults, public testing::WithParamInterface<Impairment> {};

// Ten rounds wait for 30 packets or more in turn, and send 150 kB.
TEST_P(Impaired, TheDataStillArrives) {
  const auto& [name, spec, counter, at_least] = GetParam();
  Connect({.timeout = 18});
  const uint64_t before = Counter(counter);
  Inject(std::string(spec) + kElsewhere);
  MoveCheckedData(10);
  EXPECT_EQ(Counter(counter), before);

  Inject(spec);
  const auto start = std::chrono::steady_clock::now();
  MoveCheckedData(10);
  EXPECT_GE(std::chrono::steady_clock::now() - start, at_least);
  const uint64_t after = Counter(counter);
  EXPECT_GT(after, before);

  Clear();
  const uint64_t cleared = Counter(counter);
  MoveCheckedData(10);
  EXPECT_EQ(Counter(counter), cleared);
}

INSTANTIATE_TEST_SUITE_P(
    Faults, Impaired,
    testing::Values(Impairment{"drop", "drop=15%,seed=1", "fault_dropped"},
                    Impairment{"delay", "delay=3ms", "fault_delayed", 90ms},
                    Impairment{"delay_coming_in", "delay=3ms,direction=in", "fault_delayed", 90ms},
                    Impairment{"jitter", "delay=3ms,jitter=1ms", "fault_delayed", 60ms},
                    Impairment{"reorder", "reorder=30%,seed=1", "fault_reordered"},
                    Impairment{"duplicate", "duplicate=30%,seed=1", "fault_duplicated"},
                    Impairment{"rate", "rate=10Mbit", "fault_throttled", 100ms},
                    Impairment{"ecn", "ecn=30%,seed=1", "fault_marked"}),
    [](const auto& each) { return each.param.name; });

TEST_F(Faults, ComeAndGoInTheMiddleOfMessages) {
  Connect({.timeout = 18});
  const Buffer source = NewBuffer(4 << 20), sink = NewBuffer(4 << 20);
  for (const char* spec :
       {"delay=1ms,drop=1%", "rate=50Mbit", "delay=1h,direction=in", "partition"}) {
    std::ranges::fill(sink.bytes, 0);
    ibv_send_wr write = Rdma(IBV_WR_RDMA_WRITE, sink.address(), sink.mr->rkey);
    Inject(spec);
    ASSERT_EQ(Post(a, write, {source.sge(0, source.bytes.size())}), 0);
    PostRead();
    Clear();
    EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS) << spec;
    EXPECT_TRUE(std::ranges::equal(sink.bytes, source.bytes)) << spec;
  }
}

// The ICRC makes a corrupted packet a lost one. MPA's CRC comes too late for that.
TEST_F(Faults, Corruption) {
  Connect();
  const char* caught = is_iwarp() ? "terminate_sent_mpa_crc" : "drop_bad_icrc";
  const uint64_t before = Counter(caught);
  Inject(std::string("corrupt=100%") + kElsewhere);
  MoveCheckedData(1);
  for (const std::string direction : {"out", "in"}) {
    Connect();
    Inject("corrupt=100%,nth=1,direction=" + direction + AimedAt(a));
    EXPECT_EQ(Read() == IBV_WC_SUCCESS, !is_iwarp());
  }
  EXPECT_EQ(Counter(caught), before + 2);
}

TEST_F(Faults, AnOpcodeLimitsAPacketFault) {
  Connect();
  const uint64_t before = Counter("fault_dropped");
  Inject("drop=100%,nth=1,opcode=read");
  EXPECT_EQ(Write(), IBV_WC_SUCCESS);
  EXPECT_EQ(Counter("fault_dropped"), before);
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
  EXPECT_EQ(Counter("fault_dropped"), before + 1);
}

TEST_F(Faults, APartitionHoldsTrafficUntilItEnds) {
  Connect({.timeout = 18});
  Inject(std::string("partition") + kElsewhere);
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
  for (const Endpoint& end : {a, b}) {
    const uint64_t before = Counter("fault_partitioned");
    Inject("partition" + AimedAt(end));
    PostRead();
    ASSERT_TRUE(Eventually([&] { return Counter("fault_partitioned") > before; }));
    ibv_wc none{};
    EXPECT_EQ(ibv_poll_cq(a.cq, 1, &none), 0);
    Clear();
    EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);
  }
}

TEST_F(Faults, APortGoesDownAndComesUp) {
  Connect({.timeout = 18});
  Inject(std::string("port=down") + kAnotherProcess);
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
  EXPECT_EQ(PortState(), IBV_PORT_ACTIVE);
  EXPECT_EQ(NextEvent(0), std::nullopt);

  Inject("port=down,nth=2");
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
  PostRead();
  EXPECT_EQ(NextEvent(), IBV_EVENT_PORT_ERR);
  EXPECT_EQ(PortState(), IBV_PORT_DOWN);
  ibv_wc none{};
  EXPECT_EQ(ibv_poll_cq(a.cq, 1, &none), 0);
  Clear();
  EXPECT_EQ(NextEvent(), IBV_EVENT_PORT_ACTIVE);
  EXPECT_EQ(PortState(), IBV_PORT_ACTIVE);
  EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_SUCCESS);

  Inject("port=down,after=20ms,for=20ms");
  EXPECT_EQ(NextEvent(), IBV_EVENT_PORT_ERR);
  EXPECT_EQ(NextEvent(), IBV_EVENT_PORT_ACTIVE);
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
}

TEST_F(Faults, TheNthRequestGetsAStatus) {
  Connect();
  Inject("status=loc_len_err" + AimedAt(b));
  Inject("status=IBV_WC_REM_OP_ERR,opcode=write,nth=2");
  const std::vector statuses{Write(), Read(), Read(), Write(), Write()};
  EXPECT_THAT(statuses, ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_SUCCESS,
                                    IBV_WC_REM_OP_ERR, IBV_WC_WR_FLUSH_ERR));
  EXPECT_EQ(StateOf(a), IBV_QPS_ERR);
}

TEST_F(Faults, TheNthReceiveGetsAStatus) {
  Connect();
  Inject("status=loc_prot_err,opcode=recv,nth=2");
  for (int i = 0; i < 4; ++i) PostReceive(b, {remote.sge(0, 8)});
  for (int i = 0; i < 3; ++i) Post(a, {.opcode = IBV_WR_SEND}, {local.sge(0, 8)});
  if (!is_iwarp()) {
    EXPECT_EQ(NextCompletion(a.cq).status, IBV_WC_REM_OP_ERR) << "the sender learns of it";
  }
  for (const auto status :
       {IBV_WC_SUCCESS, IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR, IBV_WC_WR_FLUSH_ERR}) {
    EXPECT_EQ(NextCompletion(b.cq).status, status);
  }
  EXPECT_EQ(StateOf(b), IBV_QPS_ERR);
}

TEST_F(Faults, AQpFails) {
  Connect();
  Inject(std::string("event=qp_fatal") + kElsewhere);
  Inject("event=qp_fatal,nth=2");
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
  EXPECT_EQ(NextEvent(0), std::nullopt);
  EXPECT_EQ(Read(), IBV_WC_WR_FLUSH_ERR);
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_FATAL);

  Connect();
  Inject("event=qp_fatal" + AimedAt(b));
  EXPECT_EQ(StateOf(b), IBV_QPS_ERR) << "with no nth, it strikes at once";
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_FATAL);
}

TEST_F(Faults, TheRequestsBeforeTheNthAllSucceed) {
  Connect();
  Inject("delay=1ms");
  Inject("event=qp_fatal,nth=4");
  for (int i = 0; i < 6; ++i) PostRead();
  for (int i = 1; i <= 6; ++i) {
    EXPECT_EQ(NextCompletion(a.cq).status, i < 4 ? IBV_WC_SUCCESS : IBV_WC_WR_FLUSH_ERR) << i;
  }
}

TEST_F(Faults, ACqFailsAndItsQpWithIt) {
  Connect();
  Inject(std::string("event=cq_err") + kAnotherProcess);
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
  EXPECT_EQ(NextEvent(0), std::nullopt);
  Inject("event=cq_err" + AimedAt(a));
  EXPECT_EQ(NextEvent(), IBV_EVENT_CQ_ERR);
  EXPECT_EQ(NextEvent(), IBV_EVENT_QP_FATAL);
  EXPECT_EQ(StateOf(a), IBV_QPS_ERR);
}

TEST_F(Faults, ADeviceFailsAndCanBeOpenedAgain) {
  Connect();
  Inject(std::string("event=device_fatal") + kAnotherProcess);
  Inject("event=device_fatal,nth=2");
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
  PostRead();
  EXPECT_EQ(NextEvent(), IBV_EVENT_DEVICE_FATAL);
  EXPECT_EQ(ibv_alloc_pd(context), nullptr);
  EXPECT_EQ(errno, EIO);
  SetUp();
  Connect();
  EXPECT_EQ(Read(), IBV_WC_SUCCESS);
}

// Has a call fail once, and then repeats it. `call` returns an errno.
class FailingCalls : public Faults {
 protected:
  static void ExpectOneFailure(const std::string& name, const std::function<int()>& call) {
    Inject("call=" + name + ",errno=EPERM" + kAnotherProcess);
    Inject("call=" + name + ",errno=ENOSPC,nth=1");
    EXPECT_EQ(call(), ENOSPC) << name;
    EXPECT_EQ(call(), 0) << name;
    Clear();
  }
  static int ErrorOf(const void* made) { return made != nullptr ? 0 : errno; }
  static int ErrorOf(int result) { return result < 0 ? errno : result; }
};

#define EXPECT_ONE_FAILURE(name, ...) \
  ExpectOneFailure(#name, [&] { return ErrorOf(name(__VA_ARGS__)); })
#define EXPECT_ONE_FAILURE_TO_MAKE(object, name, ...) \
  ExpectOneFailure(#name, [&] { return ErrorOf((object) = name(__VA_ARGS__)); })

TEST_F(FailingCalls, OfDevicesAndMemory) {
  ibv_device_attr device{};
  ibv_port_attr port{};
  ibv_pd* other = nullptr;
  ibv_mr* mr = nullptr;
  ibv_mw* mw = nullptr;
  EXPECT_ONE_FAILURE(ibv_open_device, context->device);
  EXPECT_ONE_FAILURE(ibv_query_device, context, &device);
  ExpectOneFailure("ibv_query_port", [&] { return ibv_query_port(context, 1, &port); });
  EXPECT_ONE_FAILURE_TO_MAKE(other, ibv_alloc_pd, context);
  ExpectOneFailure("ibv_reg_mr",
                   [&] { return ErrorOf(mr = ibv_reg_mr(other, &port, sizeof port, 0)); });
  EXPECT_ONE_FAILURE(ibv_rereg_mr, mr, IBV_REREG_MR_CHANGE_PD, pd, nullptr, 0, 0);
  EXPECT_ONE_FAILURE(ibv_dereg_mr, mr);
  EXPECT_ONE_FAILURE_TO_MAKE(mw, ibv_alloc_mw, other, IBV_MW_TYPE_1);
  EXPECT_ONE_FAILURE(ibv_dealloc_mw, mw);
  EXPECT_ONE_FAILURE(ibv_dealloc_pd, other);
}

TEST_F(FailingCalls, OfQueues) {
  ibv_cq* cq = nullptr;
  ibv_modify_cq_attr moderation{.attr_mask = IBV_CQ_ATTR_MODERATE};
  EXPECT_ONE_FAILURE(ibv_create_comp_channel, context);
  EXPECT_ONE_FAILURE_TO_MAKE(cq, ibv_create_cq, context, 4, nullptr, nullptr, 0);
  EXPECT_ONE_FAILURE(ibv_resize_cq, cq, 8);
  EXPECT_ONE_FAILURE(ibv_modify_cq, cq, &moderation);
  ibv_srq* srq = nullptr;
  ibv_srq_init_attr shared{.attr = {4, 1}};
  EXPECT_ONE_FAILURE_TO_MAKE(srq, ibv_create_srq, pd, &shared);
  EXPECT_ONE_FAILURE(ibv_modify_srq, srq, &shared.attr, IBV_SRQ_LIMIT);
  EXPECT_ONE_FAILURE(ibv_query_srq, srq, &shared.attr);
  ibv_qp* qp = nullptr;
  ibv_qp_init_attr shape{.send_cq = cq, .recv_cq = cq, .cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC};
  ibv_qp_attr attributes{.qp_state = IBV_QPS_ERR};
  EXPECT_ONE_FAILURE_TO_MAKE(qp, ibv_create_qp, pd, &shape);
  EXPECT_ONE_FAILURE(ibv_modify_qp, qp, &attributes, IBV_QP_STATE);
  EXPECT_ONE_FAILURE(ibv_query_qp, qp, &attributes, IBV_QP_STATE, &shape);

  Connect();
  ibv_recv_wr receive{};
  ibv_recv_wr* bad_receive = nullptr;
  ibv_wc completion{};
  ExpectOneFailure("ibv_post_send", [&] { return Post(a, {.opcode = IBV_WR_RDMA_WRITE}, {}); });
  EXPECT_ONE_FAILURE(ibv_post_recv, b.qp, &receive, &bad_receive);
  EXPECT_ONE_FAILURE(ibv_post_srq_recv, srq, &receive, &bad_receive);
  ExpectOneFailure("ibv_poll_cq", [&] { return -ibv_poll_cq(cq, 1, &completion); });
  EXPECT_ONE_FAILURE(ibv_req_notify_cq, cq, 0);
  EXPECT_ONE_FAILURE(ibv_destroy_qp, qp);
  EXPECT_ONE_FAILURE(ibv_destroy_srq, srq);
  EXPECT_ONE_FAILURE(ibv_destroy_cq, cq);
}

TEST_F(FailingCalls, OfTheCm) {
  rdma_event_channel* channel = rdma_create_event_channel();
  const auto next = [&](rdma_cm_event_type type) {
    rdma_cm_event* event = nullptr;
    rdma_cm_id* id = nullptr;
    while (id == nullptr && rdma_get_cm_event(channel, &event) == 0) {
      if (event->event == type) id = event->id;
      rdma_ack_cm_event(event);
    }
    return id;
  };
  sockaddr_in loopback{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  rdma_cm_id* listener = nullptr;
  EXPECT_ONE_FAILURE(rdma_create_id, channel, &listener, nullptr, RDMA_PS_TCP);
  EXPECT_ONE_FAILURE(rdma_bind_addr, listener, reinterpret_cast<sockaddr*>(&loopback));
  EXPECT_ONE_FAILURE(rdma_listen, listener, 2);
  for (const bool accepts : {false, true}) {
    rdma_cm_id* caller = nullptr;
    rdma_create_id(channel, &caller, nullptr, RDMA_PS_TCP);
    EXPECT_ONE_FAILURE(rdma_resolve_addr, caller, nullptr, rdma_get_local_addr(listener), 1000);
    next(RDMA_CM_EVENT_ADDR_RESOLVED);
    EXPECT_ONE_FAILURE(rdma_resolve_route, caller, 1000);
    next(RDMA_CM_EVENT_ROUTE_RESOLVED);
    rdma_conn_param parameters{.qp_num = NewEndpoint({}).qp->qp_num};
    EXPECT_ONE_FAILURE(rdma_connect, caller, &parameters);
    rdma_cm_id* request = next(RDMA_CM_EVENT_CONNECT_REQUEST);
    parameters.qp_num = NewEndpoint({}).qp->qp_num;
    if (accepts) {
      EXPECT_ONE_FAILURE(rdma_accept, request, &parameters);
      EXPECT_ONE_FAILURE(rdma_disconnect, request);
    } else {
      EXPECT_ONE_FAILURE(rdma_reject, request, nullptr, 0);
    }
  }
}

using RoceFailingCalls = FailingCalls;

TEST_F(RoceFailingCalls, OfDatagramsAndXrc) {
  ibv_ah* ah = nullptr;
  ibv_ah_attr address = AddressOfSelf();
  EXPECT_ONE_FAILURE_TO_MAKE(ah, ibv_create_ah, pd, &address);
  EXPECT_ONE_FAILURE(ibv_destroy_ah, ah);
  ibv_qp* qp = NewEndpoint({.type = IBV_QPT_UD}).qp;
  const ibv_gid group{.raw = {0xff, 0x0e, 1}};
  EXPECT_ONE_FAILURE(ibv_attach_mcast, qp, &group, 0);
  EXPECT_ONE_FAILURE(ibv_detach_mcast, qp, &group, 0);

  rdma_cm_id* id = nullptr;
  sockaddr_in own{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  sockaddr_in ip_group{.sin_family = AF_INET, .sin_addr = {htonl(0xef010203)}};
  rdma_create_id(rdma_create_event_channel(), &id, nullptr, RDMA_PS_UDP);
  rdma_bind_addr(id, reinterpret_cast<sockaddr*>(&own));
  EXPECT_ONE_FAILURE(rdma_join_multicast, id, reinterpret_cast<sockaddr*>(&ip_group), nullptr);

  ibv_xrcd* xrcd = nullptr;
  ibv_xrcd_init_attr domain{IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, -1, O_CREAT};
  EXPECT_ONE_FAILURE_TO_MAKE(xrcd, ibv_open_xrcd, context, &domain);
  EXPECT_ONE_FAILURE(ibv_close_xrcd, xrcd);
  ibv_qp_init_attr_ex target{.qp_type = IBV_QPT_XRC_RECV,
                             .comp_mask = IBV_QP_INIT_ATTR_XRCD,
                             .xrcd = ibv_open_xrcd(context, &domain)};
  EXPECT_ONE_FAILURE_TO_MAKE(qp, ibv_create_qp_ex, context, &target);
  ibv_qp_open_attr shared{IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
                          qp->qp_num, target.xrcd, nullptr, IBV_QPT_XRC_RECV};
  EXPECT_ONE_FAILURE(ibv_open_qp, context, &shared);
}

// Datagrams show just what the network has done, since nothing repairs it.
class RoceFaults : public Faults {
 protected:
  static constexpr uint32_t kDatagrams = 200;

  static std::vector<uint32_t> All() {
    std::vector<uint32_t> numbers(kDatagrams);
    std::iota(numbers.begin(), numbers.end(), 0);
    return numbers;
  }

  // Returns the numbers of the datagrams in the order of their arrival. The last of them has passed
  // once a later WRITE has, which the fault makes go as packets too.
  std::vector<uint32_t> Arrivals(const std::string& spec) {
    Connect({.type = IBV_QPT_UD, .depth = 2 * kDatagrams});
    const Endpoint sender = a, receiver = b;
    Connect();
    Inject(spec + ",opcode=send");
    for (uint32_t i = 0; i < 2 * kDatagrams; ++i) PostReceive(receiver, {remote.sge(0, 64)});
    ibv_ah_attr address = AddressOfSelf();
    ibv_send_wr wr{.opcode = IBV_WR_SEND_WITH_IMM, .send_flags = IBV_SEND_SIGNALED};
    wr.wr.ud = {ibv_create_ah(pd, &address), receiver.qp->qp_num, kQkey};
    for (wr.imm_data = 0; wr.imm_data < kDatagrams; ++wr.imm_data) Post(sender, wr, {});
    for (uint32_t i = 0; i < kDatagrams; ++i) NextCompletion(sender.cq);
    EXPECT_EQ(Write(), IBV_WC_SUCCESS);
    Clear();
    Inject("drop=0%");
    EXPECT_EQ(Write(), IBV_WC_SUCCESS);
    Clear();
    std::vector<uint32_t> numbers;
    for (ibv_wc arrival{}; ibv_poll_cq(receiver.cq, 1, &arrival) == 1;) {
      numbers.push_back(arrival.imm_data);
    }
    // In this order, the next call's QPs get the same handles.
    for (const Endpoint& end : {b, a, receiver, sender}) ibv_destroy_qp(end.qp);
    return numbers;
  }
};

TEST_F(RoceFaults, ASeedRepeatsTheChoices) {
  const uint64_t before = Counter("fault_dropped");
  const std::vector<uint32_t> first = Arrivals("drop=25%,seed=7");
  EXPECT_EQ(first.size() + Counter("fault_dropped") - before, kDatagrams);
  EXPECT_THAT(first.size(), testing::AllOf(testing::Gt(130), testing::Lt(170)));
  EXPECT_EQ(Arrivals("drop=25%,seed=7"), first);
  EXPECT_NE(Arrivals("drop=25%,seed=8"), first);
  EXPECT_NE(Arrivals("drop=25%"), Arrivals("drop=25%"));
}

TEST_F(RoceFaults, APacketMeetsAFaultOnceThoughBothItsEndsHaveIt) {
  const std::vector<uint32_t> numbers = Arrivals("duplicate=100%");
  EXPECT_EQ(numbers.size(), 2 * kDatagrams);
  EXPECT_EQ(std::set(numbers.begin(), numbers.end()).size(), kDatagrams);
}

TEST_F(RoceFaults, OnlyReorderingChangesTheOrder) {
  EXPECT_EQ(Arrivals("delay=2ms,jitter=2ms"), All());
  const std::vector<uint32_t> reordered = Arrivals("reorder=20%,seed=1");
  EXPECT_NE(reordered, All());
  EXPECT_THAT(reordered, testing::UnorderedElementsAreArray(All()));
}

TEST_F(RoceFaults, EcnMarksBringCongestionNotifications) {
  Connect();
  const uint64_t before = Counter("rp_cnp_handled");
  Inject("ecn=100%");
  MoveCheckedData(3);
  EXPECT_GT(Counter("rp_cnp_handled"), before);
}

TEST_F(RoceFaults, ALongPartitionExhaustsTheRetries) {
  Connect({.timeout = 12});
  Inject("partition");
  EXPECT_EQ(Read(), IBV_WC_RETRY_EXC_ERR);
}

}  // namespace
}  // namespace verbsd::api
