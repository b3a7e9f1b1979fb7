#include <gmock/gmock.h>

#include "config/values.h"
#include "daemon/fault/spec_parser.h"

namespace verbsd::daemon {
namespace {

using namespace std::chrono_literals;
using Kind = datapath::FaultSpec::Kind;

TEST(FaultSpec, TakesValuesAsPeopleWriteThem) {
  const datapath::FaultSpec network = ParseFaultSpec(
      " Drop = 0.5%, "
      "delay=1.5ms,jitter=50us,rate=2.5Gbps,peer=fd00::2,qp=0x1f,opcode=IBV_WR_RDMA_READ,for="
      "1min,");
  EXPECT_EQ(std::tuple(network.kind, network.drop, network.delay, network.jitter,
                       network.bits_per_second),
            std::tuple(Kind::kPackets, 0.005, 1500us, 50us, 2.5e9));
  EXPECT_EQ(std::tuple(network.peer.value_or(wire::IpAddress{}).ToString(), network.qp,
                       network.opcode, network.lasts),
            std::tuple("fd00::2", 31, verbs::Traffic::kRead, 60s));

  EXPECT_EQ(ParseFaultSpec("status=IBV_WC_GENERAL_ERR").status, IBV_WC_GENERAL_ERR);
  EXPECT_EQ(ParseFaultSpec("status=rnr-retry-exc-err").status, IBV_WC_RNR_RETRY_EXC_ERR);
  EXPECT_EQ(ParseFaultSpec("event=IBV_EVENT_CQ_ERR").event, IBV_EVENT_CQ_ERR);
  const datapath::FaultSpec call = ParseFaultSpec("errno=12,call=ibv_create_cq_ex");
  EXPECT_EQ(std::tuple(call.kind, call.call, call.error),
            std::tuple(Kind::kCall, "ibv_create_cq", ENOMEM));
}

TEST(FaultSpec, ARefusalNamesTheWordAndWhatWasMeant) {
  const std::vector<std::pair<std::string, const char*>> refusals{
      {"dorp=5%", "'dorp': did you mean 'drop'"},
      {"loss=5%", "'loss': did you mean 'drop'"},
      {"drop=5", "'drop'.*did you mean 5%"},
      {"drop=0.05", "did you mean 5%"},
      {"drop=101%", "'drop'.*0% to 100%"},
      {"drop=nan%", "'drop'.*0% to 100%"},
      {"drop", "'drop'.*as in drop=5%"},
      {"delay=2", "'delay'.*did you mean 2ms"},
      {"delay=-1ms", "'delay'.*not '-1ms'"},
      {"rate=100", "'rate'.*100Mbit"},
      {"status=retry_exceeded", "nearest is 'retry_exc_err'"},
      {"event=fatal", "nearest is 'qp_fatal'"},
      {"call=ibv_regmr,errno=EIO", "nearest is ibv_reg_mr"},
      {"call=ibv_reg_mr,errno=NOMEM", "nearest is ENOMEM"},
      {"call=ibv_reg_mr,errno=ERESTART", "does not take 'ERESTART'"},
      {"call=ibv_reg_mr", "errno=ENOMEM"},
      {"port=up", "port=down,for=2s"},
      {"partition=192.0.2.2", "peer=ADDRESS"},
      {"partition,peer=host2", "'peer'.*not 'host2'"},
      {"drop=1%,nth=0", "'nth'.*from 1"},
      {"drop=1%,drop=2%", "'drop' twice"},
      {"drop=1%,event=qp_fatal", "'event'.*a SPEC of its own"},
      {"port=down,qp=5", "'qp', which does not go with 'port'"},
      {"drop=1%,opcode=recv", "opcode=send,direction=in"},
      {"status=general_err,opcode=ack", "drop=100%,opcode=ack"},
      {"seed=7", "names no fault"},
      {"", "names no fault"},
      {"drop=5%\n", "control character"},
      {std::string(2000, ','), "longer than 1024"}};
  for (const auto& refusal : refusals) {
    EXPECT_THAT([&] { ParseFaultSpec(refusal.first); },
                testing::ThrowsMessage<config::BadValue>(testing::ContainsRegex(refusal.second)));
  }
}

}  // namespace
}  // namespace verbsd::daemon
