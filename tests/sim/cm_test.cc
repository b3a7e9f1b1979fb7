#include <deque>
#include <functional>

#include <gmock/gmock.h>

#include "protocol/roce/cm/manager.h"
#include "tests/harness/captures.h"
#include "tests/harness/sim/host.h"
#include "tests/harness/sim/refusal.h"

// Tests of the connection manager, over a network that drops and duplicates its messages.
namespace verbsd::sim {
namespace {

using namespace roce;
using enum wire::CmAttribute;
using Kind = cm::Event::Kind;
using State = cm::Connection::State;
using testing::ElementsAre;
using testing::IsEmpty;

constexpr uint64_t kService = 0x01061234;

struct CmApplication : cm::User {
  void OnEvent(const cm::Event& event) override {
    events.push_back(event.kind);
    last = event;
  }

  cm::Connection* connection = nullptr;
  std::vector<Kind> events;
  cm::Event last{};
};

// A host with a connection manager. Its applications act only when a test says so.
class Node final : public cm::Manager::Host {
 public:
  Node(Network& network, const wire::IpAddress& address) : host(network, address, 64) {
    host.on_mad = [this](const wire::Flow& from, Bytes bytes) {
      (void)manager->Receive(host.network.now(), from, Take<wire::Mad>(bytes));
    };
    Restart();
    Tick();
  }

  void Restart() {
    manager = std::make_unique<cm::Manager>(*this, wire::Guid{host.address.bytes.back()});
  }

  CmApplication& Connect(const Node& to, uint32_t qp = 77, ibv_qp_type type = IBV_QPT_RC) {
    CmApplication& application = applications.emplace_back();
    application.connection = &manager->Connect(
        host.network.now(), application, kService, {host.FlowTo(to.host), mtu, 14},
        {.qp = QpNumber{qp}, .initiator_depth = 2, .ece = ece, .private_data = {1, 2, 3}}, type);
    return application;
  }

  void Send(const wire::Flow& flow, const wire::Mad& mad) override {
    sent.push_back(mad.attribute());
    latest = mad;
    if (rewrite) rewrite(latest);
    if (drops_left[mad.attribute()]-- <= 0) host.SendMad(flow, latest);
  }
  uint32_t Random() override { return static_cast<uint32_t>(host.network.rng.Bits()); }
  void WakeBy(Time deadline) override { wake_times.push_back(deadline); }
  ibv_mtu active_mtu() const override { return mtu; }
  void OnInvalidRequest(const cm::Connection& connection, wire::RejectReason reason) override {
    if (reason == wire::RejectReason::kInvalidPathMtu)
      refused_mtus.push_back(connection.path().mtu);
  }
  Verdict OnRequest(cm::Connection& connection) override {
    if (!listening) return {};
    applications.emplace_back().connection = &connection;
    return {.user = &applications.back()};
  }

  sim::Host host;
  std::unique_ptr<cm::Manager> manager;
  bool listening = true;
  ibv_mtu mtu = IBV_MTU_1024;
  std::deque<CmApplication> applications;
  std::vector<wire::CmAttribute> sent;
  wire::Mad latest;
  std::function<void(wire::Mad&)> rewrite;  // Makes the host send what another CM would.
  cm::Ece ece;
  std::vector<ibv_mtu> refused_mtus;
  std::vector<Time> wake_times;
  std::map<wire::CmAttribute, int> drops_left;  // By message type.

 private:
  void Tick() {
    manager->OnTimer(host.network.now());
    host.network.After(20ms, [this] { Tick(); });
  }
};

class Cm : public testing::Test {
 protected:
  void Run(Duration duration = 1ms) { network.RunFor(duration); }
  CmApplication& active() { return a.applications.back(); }
  CmApplication& passive() { return b.applications.back(); }

  void Accept() {
    ASSERT_TRUE(network.RunUntil([&] { return !b.applications.empty(); }));
    passive().connection->Accept(network.now(),
                                 {.qp = QpNumber{88}, .responder_resources = 2, .ece = b.ece});
    ASSERT_TRUE(network.RunUntil([&] { return !active().events.empty(); }));
    active().connection->Confirm();
    Run();
  }

  void Establish() {
    a.Connect(b);
    Accept();
    for (Node* node : {&a, &b}) {
      node->applications.back().events.clear();
      node->sent.clear();
    }
  }

  Network network{1};
  Node a{network, kAddressA};
  Node b{network, kAddressB};
};

TEST_F(Cm, TheTwoEndsGetQpAttributesThatAgree) {
  a.Connect(b);
  Accept();
  EXPECT_THAT(a.sent, ElementsAre(kReq, kRtu));
  EXPECT_THAT(passive().events, ElementsAre(Kind::kEstablished));
  ibv_qp_attr on_a{}, on_b{};
  ASSERT_NE(active().connection->QpAttributes(IBV_QPS_RTS, on_a), 0);
  ASSERT_NE(passive().connection->QpAttributes(IBV_QPS_RTS, on_b), 0);
  EXPECT_EQ(on_a.sq_psn, on_b.rq_psn);
  EXPECT_EQ(on_a.rq_psn, on_b.sq_psn);
  EXPECT_EQ(on_a.dest_qp_num, 88);
  EXPECT_EQ(on_b.dest_qp_num, 77);
  EXPECT_EQ(on_a.max_rd_atomic, 2);
  EXPECT_EQ(on_b.max_dest_rd_atomic, 2);
}

TEST_F(Cm, ACallInTheWrongStateIsRefused) {
  Establish();
  cm::Connection& connection = *active().connection;
  const std::string refusal = "the connection is in the wrong state";
  ibv_qp_attr attributes;
  EXPECT_EQ(RefusalOf([&] { connection.Accept(network.now(), {}); }), refusal);
  EXPECT_EQ(RefusalOf([&] { connection.Confirm(); }), refusal);
  EXPECT_EQ(RefusalOf([&] { connection.Establish(); }), refusal);
  EXPECT_EQ(RefusalOf([&] { connection.Reject(network.now(), {}); }), refusal);
  EXPECT_EQ(RefusalOf([&] { connection.QpAttributes(IBV_QPS_SQD, attributes); }), refusal);
  EXPECT_THAT(a.sent, IsEmpty());
  cm::Connection& datagram = *a.Connect(b, 0, IBV_QPT_UD).connection;
  EXPECT_EQ(RefusalOf([&] { datagram.Disconnect(network.now()); }), refusal);
}

TEST_F(Cm, TheHostIsToldOfEachDeadline) {
  network.faults.drop = 1;
  a.Connect(b);
  const Time first = a.manager->deadline();
  a.manager->OnTimer(first);
  EXPECT_THAT(a.wake_times, ElementsAre(first, a.manager->deadline()));
}

TEST_F(Cm, ALostReqRepOrRtuIsRetransmitted) {
  a.drops_left = {{kReq, 2}, {kRtu, 2}};
  b.drops_left = {{kRep, 2}};
  a.Connect(b);
  Accept();
  Run(30s);
  EXPECT_EQ(b.applications.size(), 1);
  EXPECT_THAT(active().events, ElementsAre(Kind::kReplied));
  EXPECT_THAT(passive().events, ElementsAre(Kind::kEstablished));
}

TEST_F(Cm, DataBeforeTheRtuEstablishesOnce) {
  a.drops_left = {{kRtu, 1}};
  a.Connect(b);
  Accept();
  passive().connection->Establish();
  Run(30s);
  EXPECT_THAT(b.sent, ElementsAre(kRep));
  EXPECT_THAT(passive().events, ElementsAre(Kind::kEstablished));
}

TEST_F(Cm, AnMraKeepsTheRequesterWaitingForASlowAccept) {
  a.Connect(b);
  Run(5min);
  EXPECT_THAT(b.sent, testing::Each(kMra));
  EXPECT_THAT(active().events, IsEmpty());
  Accept();
  EXPECT_EQ(passive().connection->state(), State::kEstablished);
}

TEST_F(Cm, MrasCannotHoldAnAttemptForEver) {
  b.rewrite = [](wire::Mad& mra) { mra.data[offsetof(wire::Mra, service_timeout)] = 31 << 3; };
  a.Connect(b);
  Run(18min);
  EXPECT_THAT(active().events, IsEmpty());
  Run(1min);
  EXPECT_THAT(active().events, ElementsAre(Kind::kUnreachable));
}

TEST_F(Cm, AnUnansweredReqEndsInUnreachable) {
  network.faults.drop = 1;
  a.Connect(b);
  Run(2min);
  EXPECT_EQ(std::ranges::count(a.sent, kReq), 16);
  EXPECT_THAT(active().events, ElementsAre(Kind::kUnreachable));
  EXPECT_EQ(active().last.status, -ETIMEDOUT);
}

TEST_F(Cm, ARequestWithNoListenerIsRejectedAndLeavesNoState) {
  b.listening = false;
  a.Connect(b);
  Run();
  EXPECT_EQ(active().last.status, 8);
  EXPECT_EQ(b.manager->size(), 0);
}

TEST_F(Cm, ALostRejIsRetransmittedWithoutASecondConnectRequest) {
  b.drops_left = {{kRej, 1}};
  a.Connect(b);
  Run();
  passive().connection->Release(network.now());
  Run(1s);
  EXPECT_EQ(b.applications.size(), 1);
  EXPECT_EQ(active().last.status, 28);
}

TEST_F(Cm, ARequesterThatGivesUpTellsTheListener) {
  a.Connect(b).connection->Release(network.now());
  Run();
  EXPECT_THAT(passive().events, ElementsAre(Kind::kRejected));
}

TEST_F(Cm, ThePathMtuComesDownToWhatBothEndsHave) {
  a.mtu = IBV_MTU_4096;
  network.faults.duplicate = 1;
  a.Connect(b);
  Accept();
  EXPECT_EQ(active().connection->path().mtu, IBV_MTU_1024);
  EXPECT_EQ(passive().connection->path().mtu, IBV_MTU_1024);
  EXPECT_EQ(std::ranges::count(a.sent, kReq), 2) << "the REJ says which MTU will do";
  EXPECT_THAT(b.refused_mtus, testing::AllOf(testing::Not(IsEmpty()), testing::Each(IBV_MTU_4096)));
}

TEST_F(Cm, ThePathMtuComesDownInStepsIfTheRejNamesNone) {
  a.mtu = IBV_MTU_4096;
  b.rewrite = [](wire::Mad& mad) {
    if (mad.attribute() == kRej) mad.data[offsetof(wire::Rej, information_length)] = 0;
  };
  a.Connect(b);
  Accept();
  EXPECT_THAT(b.refused_mtus, ElementsAre(IBV_MTU_4096, IBV_MTU_2048));
}

TEST_F(Cm, AReqLimitsNoRate) {
  a.Connect(b);
  EXPECT_EQ(a.latest.As<wire::Req>().primary.label_and_rate & 0x3f, 0);
}

TEST_F(Cm, TheAckTimeoutCoversThePeersAckDelay) {
  // The path's own timeout is 14.
  uint32_t qp = 0;
  for (const auto& [delay, timeout] :
       {std::pair{0, 14}, {12, 14}, {13, 15}, {15, 16}, {20, 20}, {31, 31}}) {
    b.applications.clear();
    b.Restart();
    b.rewrite = [field = delay << 3](wire::Mad& rep) {
      rep.data[offsetof(wire::Rep, delay_and_flow_control)] = static_cast<uint8_t>(field);
    };
    a.Connect(b, ++qp);
    Accept();
    ibv_qp_attr attributes{};
    active().connection->QpAttributes(IBV_QPS_RTS, attributes);
    EXPECT_EQ(attributes.timeout, timeout) << "for a delay of " << delay;
  }
}

// The offsets in this test and the next are those of Linux's ibta_vol1_c12.h.
TEST_F(Cm, EceReachesThePeerInBothDirections) {
  a.ece = {0x0002c9, 0x11223344};
  b.ece = {0x123456, 0x55667788};
  a.Connect(b);
  EXPECT_THAT(Bytes(a.latest.data).subspan(5, 3), ElementsAre(0x00, 0x02, 0xc9));
  EXPECT_THAT(AsBytes(a.latest).subspan(20, 4), ElementsAre(0x11, 0x22, 0x33, 0x44));
  Accept();
  EXPECT_THAT((std::array{b.latest.data[15], b.latest.data[19], b.latest.data[23]}),
              ElementsAre(0x12, 0x34, 0x56));
  EXPECT_EQ(passive().connection->peer_terms().ece, a.ece);
  EXPECT_EQ(active().last.terms.ece, b.ece);
}

TEST_F(Cm, XrcJoinsASenderToAReceiver) {
  a.Connect(b, 77, IBV_QPT_XRC_SEND);
  EXPECT_EQ(a.latest.data[43] & 6, 6);
  EXPECT_EQ(a.latest.data[51] & 7, 1);
  Accept();
  EXPECT_THAT(Bytes(b.latest.data).subspan(12, 7), ElementsAre(0, 0, 0, 0, 0, 0, 88));
  EXPECT_EQ(passive().connection->qp_type(), IBV_QPT_XRC_RECV);
  ibv_qp_attr attributes{};
  EXPECT_EQ(passive().connection->QpAttributes(IBV_QPS_RTS, attributes),
            IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT);
  EXPECT_FALSE(active().connection->QpAttributes(IBV_QPS_RTR, attributes) & IBV_QP_MIN_RNR_TIMER);
  EXPECT_EQ(attributes.dest_qp_num, 88);
}

TEST_F(Cm, AReqForReliableDatagramsIsRejected) {
  a.rewrite = [](wire::Mad& req) {
    req.data[offsetof(wire::Req, timeout_and_transport)] |= 2 << 1;
  };
  a.Connect(b);
  Run();
  EXPECT_EQ(active().last.status, 9);
}

TEST_F(Cm, CrossedDisconnectsEndBothSidesOnce) {
  Establish();
  active().connection->Disconnect(network.now());
  passive().connection->Disconnect(network.now());
  Run(5s);
  for (const CmApplication& end : {active(), passive()}) {
    EXPECT_THAT(end.events, ElementsAre(Kind::kDisconnected, Kind::kTimeWaitOver));
  }
}

TEST_F(Cm, ALostDrepIsRepeatedFromTimeWait) {
  Establish();
  b.drops_left = {{kDrep, 1}};
  active().connection->Disconnect(network.now());
  Run();
  EXPECT_THAT(b.sent, IsEmpty()) << "the DREP waits for the application";
  passive().connection->Release(network.now());
  Run(500ms);
  EXPECT_THAT(active().events, ElementsAre(Kind::kDisconnected));
  EXPECT_EQ(active().last.status, 0);
}

TEST_F(Cm, OnlyThePeersHostCanEndAConnection) {
  Establish();
  wire::Mad dreq{};
  const auto deliver = std::exchange(
      b.host.on_mad, [&](const wire::Flow&, Bytes bytes) { dreq = Take<wire::Mad>(bytes); });
  active().connection->Disconnect(network.now());
  Run();
  b.host.on_mad = deliver;

  Node stranger(network, AddressOf(3));
  stranger.Send(stranger.host.FlowTo(b.host), dreq);
  Run();
  EXPECT_THAT(passive().events, IsEmpty());
  a.Send(a.host.FlowTo(b.host), dreq);
  Run();
  EXPECT_THAT(passive().events, ElementsAre(Kind::kDisconnected));
}

TEST_F(Cm, APeerThatRestartedMakesItsOldConnectionStale) {
  Establish();
  a.Restart();
  a.Connect(b);
  Run();
  EXPECT_EQ(active().last.status, 10);
  EXPECT_THAT(passive().events, ElementsAre(Kind::kDisconnected));
}

TEST_F(Cm, SidrSurvivesALostReply) {
  b.drops_left = {{kSidrRep, 1}};
  a.Connect(b, 0, IBV_QPT_UD);
  Run();
  passive().connection->Accept(network.now(), {.qp = QpNumber{88}, .qkey = 99});
  Run(5s);
  EXPECT_EQ(b.applications.size(), 1);
  EXPECT_THAT(active().events, ElementsAre(Kind::kEstablished));
  EXPECT_EQ(active().last.terms.qp, QpNumber{88});
  EXPECT_EQ(active().last.terms.qkey, 99);
}

TEST_F(Cm, ReadsTheRequestsThatLinuxSends) {
  for (const char* capture : {"roce-cm-rping.", "roce-cm-rping-ipv6.", "roce-cm-sidr."}) {
    const Buffer first = CapturedDatagrams(capture).front();
    wire::Datagram datagram;
    wire::Packet packet;
    ASSERT_FALSE(wire::ParseDatagram(first, datagram) ||
                 wire::ParsePacket(datagram.payload, packet));
    b.host.on_mad(datagram.flow, packet.payload);
    const cm::Connection& connection = *passive().connection;
    EXPECT_EQ(connection.service_id(), (connection.datagram() ? 0x01110000 : 0x01060000) + 7174);
    Bytes private_data = connection.peer_terms().private_data;
    const auto header = Take<wire::IpCmHeader>(private_data);
    const auto ours =
        wire::IpCmHeader::For(datagram.flow.source, header.source_port, datagram.flow.destination);
    EXPECT_TRUE(std::ranges::equal(AsBytes(header), AsBytes(ours)));
  }
  EXPECT_EQ(b.applications.size(), 3);
}

// Applications make valid calls at random times. Then the faults stop, and all ids are released.
void RunSeed(uint64_t seed) {
  Network network(seed);
  Rng& rng = network.rng;
  Node a(network, kAddressA), b(network, kAddressB);
  network.faults = {
      .drop = rng.Between(0, 30) / 100.0, .duplicate = 0.2, .delay = 0.3, .max_delay = 600ms};
  for (uint32_t i = 1; i <= 6; ++i) (i % 2 == 0 ? a : b).Connect(i % 2 == 0 ? b : a, i);

  for (int step = 0; step < 300; ++step) {
    network.RunFor(Duration(rng.Between(0, 50'000'000)));
    std::deque<CmApplication>& applications = (rng.Chance(0.5) ? a : b).applications;
    CmApplication& application =
        applications[rng.Between(0, static_cast<uint32_t>(applications.size() - 1))];
    cm::Connection* connection = application.connection;
    if (connection == nullptr) continue;
    if (rng.Chance(0.03)) {
      std::exchange(application.connection, nullptr)->Release(network.now());
    } else if (rng.Chance(0.05)) {
      if (connection->state() < State::kEstablished) {
        connection->Reject(network.now(), wire::RejectReason::kConsumer);
      } else {
        connection->Disconnect(network.now());
      }
    } else if (connection->state() == State::kReqReceived) {
      connection->Accept(network.now(), {.qp = QpNumber{100}});
    } else if (connection->state() == State::kRepReceived) {
      connection->Confirm();
    }
  }

  network.faults = {};
  network.RunFor(1min);
  const auto established = [](const Node& node) {
    return std::ranges::count_if(node.applications, [](const CmApplication& application) {
      return application.connection != nullptr &&
             application.connection->state() == State::kEstablished;
    });
  };
  EXPECT_EQ(established(a), established(b)) << "a connection is half open";
  for (Node* node : {&a, &b}) {
    node->listening = false;
    for (CmApplication& application : node->applications) {
      for (const Kind kind : application.events) {
        EXPECT_EQ(std::ranges::count(application.events, kind), 1);
      }
      if (application.connection != nullptr) application.connection->Release(network.now());
    }
  }
  network.RunFor(1min);
  EXPECT_EQ(a.manager->size() + b.manager->size(), 0);
}

TEST(CmSimulation, NoEventComesTwiceNothingIsHalfOpenAndNothingLeaks) {
  ForEachSeed(1000, RunSeed);
}

}  // namespace
}  // namespace verbsd::sim
