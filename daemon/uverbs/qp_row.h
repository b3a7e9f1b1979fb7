#pragma once

#include "daemon/control/session.h"
#include "datapath/queues/qp.h"

namespace verbsd::daemon {

// Describes a QP for `verbsctl res` and `rdma resource`. Its worker must be paused.
Row DescribeQp(datapath::Qp& qp);

}  // namespace verbsd::daemon
