#include "daemon/uverbs/qp_row.h"

#include "datapath/incident/causes.h"
#include "protocol/verbs/names.h"

namespace verbsd::daemon {

Row DescribeQp(datapath::Qp& qp) {
  const Time now = Now();
  qp.state_machine().UpdateCounters();
  const ibv_qp_attr attributes = qp.state_machine().Query();
  const verbs::QpCounters& counters = qp.state_machine().own_counters();
  CounterValues nonzero;
  for (const PortCounter counter : verbs::QpCounters::kKept) {
    if (counters[counter] != 0) nonzero.emplace_back(counter, counters[counter]);
  }
  const datapath::QpWatch& watch = qp.watch();
  const datapath::RingReader* receives = qp.receives();
  const std::optional<ibv_wc_status> error = watch.last_error();
  const std::optional<Cause> cause = watch.cause();
  return {{"lqpn", ToInteger(qp.spec().number)},
          {"type", Constant{verbs::TypeName(qp.spec().type), qp.spec().type}},
          {"state", Constant{verbs::StateName(attributes.qp_state), attributes.qp_state}},
          {"peer", qp.peer()},
          {"rqpn", attributes.dest_qp_num},
          {"sq_psn", attributes.sq_psn},
          {"rq_psn", attributes.rq_psn},
          {"pdn", qp.spec().pd},
          {"mtu", qp.mtu()},
          {"sq_used", qp.requests().Depth()},
          {"sq_size", qp.requests().ring().slots()},
          {"rq_used", receives != nullptr ? receives->Depth() : 0},
          {"rq_size", receives != nullptr ? receives->ring().slots() : 0},
          {"oldest_ms", static_cast<uint64_t>(watch.OldestAge(now) / std::chrono::milliseconds(1))},
          {"wrs", watch.completed_requests()},
          {"tx_pkts", counters[PortCounter::kSentPkts]},
          {"rx_pkts", counters[PortCounter::kRcvdPkts]},
          {"resent", counters.retransmissions()},
          {"drops", watch.drops()},
          {"last_error", error ? verbs::BareStatusName(*error) : ""},
          {"cause", std::string(cause ? datapath::TextOf(*cause).name : "")},
          {"counters", std::move(nonzero)}};
}

}  // namespace verbsd::daemon
