#include "tests/harness/sim/script.h"

namespace verbsd::sim {
namespace {

class Xrc : public ScriptedTest<IBV_QPT_XRC_SEND> {
 protected:
  Xrc() { Connect(a, target); }

  Endpoint& target = host_b.AddEndpoint(IBV_QPT_XRC_RECV);
};

TEST_F(Xrc, EachRequestPacketNamesTheSrqAgainAfterALoss) {
  host_a.bulk_pool.emplace(16);
  Lose(host_a, kPsn + 2);
  target.PostReceive(0, {Host::Sge(0, 8 * kMtu)});
  for (const Operation operation : {Operation::kSend, Operation::kRead, Operation::kFetchAdd}) {
    a.Post({.operation = operation,
            .flags = IBV_SEND_SIGNALED,
            .remote = {.address = Memory::kBase + 8 * kMtu, .rkey = Host::kKey, .srq = 1}},
           {operation == Operation::kSend ? Host::Sge(0, 8 * kMtu) : Host::Sge(8 * kMtu, 8)});
  }
  Run();
  EXPECT_THAT(Statuses(a.sent), ElementsAre(IBV_WC_SUCCESS, IBV_WC_SUCCESS, IBV_WC_SUCCESS));
  EXPECT_TRUE(Copied(0, 8 * kMtu));
  EXPECT_GT(SentBy(host_a).size(), 10);
  for (const Network::Record& sent : network.log) {
    EXPECT_EQ(sent.packet.service, wire::Service::kXrc);
    EXPECT_EQ(sent.packet.xrceth.srq, sent.source == host_a.address ? 1 : 0);
  }
}

TEST_F(Xrc, AMessageCannotChangeItsSrqEvenWithinATrain) {
  target.PostReceive(0, {Host::Sge(0, 8 * kMtu)});
  for (uint32_t i = 0; i < 4; ++i) {
    wire::Packet packet =
        a.qp->NewPacket(i == 0 ? Opcode::kSendFirst : Opcode::kSendMiddle, Psn(kPsn + i));
    packet.xrceth.srq = i / 3;
    host_a.Send(a.qp->flow(), packet, Buffer(kMtu));
  }
  Run();
  EXPECT_THAT(Statuses(target.received), ElementsAre(IBV_WC_REM_INV_REQ_ERR));
  EXPECT_EQ(SentBy(host_b).back().packet.psn, kPsn + 3);
}

TEST_F(Xrc, EachHalfDropsWhatIsForTheOtherOrForRc) {
  Inject(target, target.qp->NewPacket(Opcode::kWriteOnly, Psn(kPsn)));
  Inject(a, a.qp->NewPacket(Opcode::kAcknowledge, Psn(kPsn)));
  wire::Packet rc = a.qp->NewPacket(Opcode::kWriteOnly, Psn(kPsn));
  rc.service = wire::Service::kRc;
  Inject(a, rc);
  EXPECT_EQ(host_a.counters[PortCounter::kDropWrongService], 1);
  EXPECT_EQ(host_b.counters[PortCounter::kDropWrongService], 2);
}

}  // namespace
}  // namespace verbsd::sim
