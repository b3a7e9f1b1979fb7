#include <deque>
#include <memory>

#include <gtest/gtest.h>

#include "protocol/roce/cm/manager.h"
#include "tests/fuzz/targets.h"
#include "tests/harness/sim/host.h"
#include "tests/harness/sim/refusal.h"

// Fuzzes two connection managers. The input controls their users, their clock and the network
// between them, and can forge MADs.
namespace verbsd::fuzz {
namespace {

namespace cm = roce::cm;

// A user is freed when it releases its connection, so ASan catches any later event.
struct CmUser final : cm::User {
  void OnEvent(const cm::Event& event) override {
    using enum cm::Event::Kind;
    const auto bit = [](cm::Event::Kind kind) { return 1U << static_cast<unsigned>(kind); };
    EXPECT_FALSE(seen & bit(event.kind)) << "an event came twice";
    const unsigned endings = bit(kRejected) | bit(kUnreachable) | bit(kDisconnected);
    EXPECT_TRUE(event.kind == kTimeWaitOver || !(seen & endings)) << "an event followed the end";
    seen |= bit(event.kind);
  }

  cm::Connection* connection = nullptr;
  unsigned seen = 0;
};

struct CmNode final : cm::Manager::Host {
  explicit CmNode(const wire::Flow& to_peer) : flow(to_peer), rng_state(flow.source.bytes.back()) {}

  void Send(const wire::Flow& /*flow*/, const wire::Mad& mad) override {
    EXPECT_TRUE(mad.is_cm());
    if (sent.size() == 8) sent.pop_front();
    latest = sent.emplace_back(mad);
  }
  uint32_t Random() override { return rng_state += 2; }
  void WakeBy(Time deadline) override { EXPECT_LE(manager.deadline(), deadline); }
  ibv_mtu active_mtu() const override { return mtu; }
  void OnInvalidRequest(const cm::Connection& connection, wire::RejectReason reason) override {
    if (reason != wire::RejectReason::kInvalidPathMtu) return;
    EXPECT_TRUE(connection.path().mtu > mtu || connection.path().mtu < IBV_MTU_256);
  }
  Verdict OnRequest(cm::Connection& connection) override {
    if (!listening || busy) return {.busy = busy};
    CmUser& user = *users.emplace_back(std::make_unique<CmUser>());
    user.connection = &connection;
    return {.user = &user};
  }

  const wire::Flow flow;
  uint32_t rng_state;
  ibv_mtu mtu = IBV_MTU_1024;
  bool listening = true;
  bool busy = false;
  std::deque<wire::Mad> sent;  // These have not been delivered yet.
  wire::Mad latest;
  std::vector<std::unique_ptr<CmUser>> users;
  cm::Manager manager{*this, {}};
};

class MadRun {
 public:
  explicit MadRun(Input& input) : input_(input) {}

  void Step() {
    const uint8_t choice = input_.Byte();
    CmNode& node = choice & 0x80 ? b_ : a_;
    CmNode& peer = choice & 0x80 ? a_ : b_;
    // clang-format off
    switch (choice % 12) {
      case 0: case 1: case 2: return Deliver(peer, node);
      case 3: case 4: case 5: return (void)sim::RefusalOf([&] { Act(node); });
      case 6:                 return Connect(node);
      case 7:                 return RunUntil(now_ + IbTimeout(14 + input_.Below(12)));
      case 8:                 return Reconfigure(node);
      default:                return Forge(peer, node);
    }
    // clang-format on
  }

  void Finish() {
    for (CmNode* node : {&a_, &b_}) {
      for (const auto& user : std::exchange(node->users, {})) user->connection->Release(now_);
    }
    RunUntil(now_ + std::chrono::minutes(10));
    for (const CmNode* node : {&a_, &b_}) {
      EXPECT_EQ(node->manager.size(), 0) << "a connection outlived its user for good";
      EXPECT_EQ(node->manager.deadline(), kNever);
    }
  }

 private:
  void RunUntil(Time end) {
    for (CmNode* node : {&a_, &b_}) {
      while (node->manager.deadline() <= end) node->manager.OnTimer(node->manager.deadline());
    }
    now_ = end;
  }

  void Reconfigure(CmNode& node) {
    node.listening = !input_.Flag();
    node.busy = input_.Flag();
    node.mtu = input_.OneOf({IBV_MTU_1024, IBV_MTU_256, IBV_MTU_4096});
  }

  cm::Terms ChooseTerms() {
    return {.qp = wire::QpNumber{input_.Near(7U) & wire::kQpNumberMask},
            .responder_resources = input_.Byte(),
            .initiator_depth = 1,
            .retry_count = input_.Near<uint8_t>(7),
            .private_data = Buffer(input_.Below(57), 1)};
  }

  void Connect(CmNode& node) {
    CmUser& user = *node.users.emplace_back(std::make_unique<CmUser>());
    constexpr std::array kTypes{IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_XRC_SEND, IBV_QPT_UD};
    const ibv_qp_type type = kTypes[input_.Byte() >> 6];
    user.connection =
        &node.manager.Connect(now_, user, 1, {node.flow, node.mtu, 14}, ChooseTerms(), type);
  }

  void Act(CmNode& node) {
    if (node.users.empty()) return;
    const auto user = node.users.end() - 1 - input_.Below(node.users.size());
    cm::Connection& connection = *(*user)->connection;
    const uint32_t choice = input_.Below(7);
    if (choice == 0) connection.Accept(now_, ChooseTerms());
    if (choice == 1) connection.Confirm();
    if (choice == 2) connection.Disconnect(now_);
    if (choice == 3) connection.Establish();
    if (choice == 4) connection.Reject(now_, wire::RejectReason(28 ^ input_.Byte()));
    if (choice == 5) {
      ibv_qp_attr attributes;
      const auto state = ibv_qp_state(input_.Below(IBV_QPS_ERR + 1));
      sim::RefusalOf([&] { connection.QpAttributes(state, attributes); });
      EXPECT_LE(attributes.max_rd_atomic, verbs::kMaxReadsAndAtomics);
      EXPECT_LE(attributes.max_dest_rd_atomic, verbs::kMaxReadsAndAtomics);
      EXPECT_TRUE(attributes.path_mtu >= IBV_MTU_256 && attributes.path_mtu <= IBV_MTU_4096);
    }
    if (choice == 6) {
      connection.Release(now_);
      node.users.erase(user);
    }
  }

  void Deliver(CmNode& from, CmNode& to) {
    if (from.sent.empty()) return;
    const auto chosen = from.sent.begin() + input_.Below(from.sent.size());
    wire::Mad mad = *chosen;
    if (!input_.Rarely()) from.sent.erase(chosen);
    input_.MaybeMutate(AsMutableBytes(mad));
    (void)to.manager.Receive(now_, from.flow, mad);
  }

  // Forges a reply of any type to the last MAD that `to` sent.
  void Forge(const CmNode& from, CmNode& to) {
    wire::Mad mad{.transaction = input_.Near<uint64_t>(to.latest.transaction),
                  .attribute_id = static_cast<uint16_t>(0x10 + input_.Below(10))};
    const wire::CommunicationIds ids = to.latest.As<wire::Rtu>().ids;
    const uint32_t own = mad.attribute() == wire::CmAttribute::kSidrRep ? ids.local : ids.remote;
    MutableBytes data = mad.data;
    Put(data, wire::CommunicationIds{input_.Near(own),
                                     input_.Rarely() ? 0 : input_.Near<uint32_t>(ids.local)});
    input_.Fill(data.first(input_.OneOf({0, 4, 48, 224})));
    input_.MaybeMutate(AsMutableBytes(mad));
    wire::Flow flow = from.flow;
    flow.source.bytes.back() = input_.Near(flow.source.bytes.back());
    (void)to.manager.Receive(now_, flow, mad);
  }

  Input& input_;
  Time now_{};
  CmNode a_{{sim::kAddressA, sim::kAddressB}};
  CmNode b_{{sim::kAddressB, sim::kAddressA}};
};

}  // namespace

void FuzzMad(Input& input) {
  MadRun run(input);
  while (input.NextStep()) run.Step();
  run.Finish();
}

}  // namespace verbsd::fuzz
