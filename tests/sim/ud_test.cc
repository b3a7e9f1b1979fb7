#include "tests/harness/sim/script.h"

namespace verbsd::sim {
namespace {

class Ud : public ScriptedTest<IBV_QPT_UD> {
 protected:
  static constexpr uint32_t kQkey = 7, kGrh = sizeof(ibv_grh), kLength = 100;

  Ud() {
    for (Endpoint* end : {&a, &b}) {
      end->Modify({.qp_state = IBV_QPS_INIT, .qkey = kQkey, .port_num = 1},
                  IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY);
      end->MoveTo(IBV_QPS_RTR);
      end->Modify({.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN);
    }
  }

  // The payload is just past the GRH in the memory of both hosts.
  void SendDatagram() {
    b.PostReceive(0, {Host::Sge(0, kGrh + kLength)});
    verbs::SendRequest request{.operation = Operation::kSend};
    request.datagram = {&flow, b.qp->number(), kQkey};
    a.Post(request, {Host::Sge(kGrh, kLength)});
    Run();
  }

  const wire::Flow flow = host_a.FlowTo(host_b);
};

TEST_F(Ud, AReceiveCompletesOnlyOnceItsDataIsInMemory) {
  b.received.on_push = [&](const ibv_wc&) { EXPECT_TRUE(Copied(kGrh, kLength)); };
  SendDatagram();
  EXPECT_THAT(Statuses(b.received), ElementsAre(IBV_WC_SUCCESS));
}

TEST_F(Ud, AReceiveInUnmappedMemoryFails) {
  host_b.memory.unmapped_from = Memory::kBase + kGrh + kLength - 1;
  SendDatagram();
  EXPECT_THAT(Statuses(b.received), ElementsAre(IBV_WC_LOC_PROT_ERR));
  EXPECT_EQ(b.qp->state(), IBV_QPS_ERR);
}

}  // namespace
}  // namespace verbsd::sim
