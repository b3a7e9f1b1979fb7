#pragma once

#include <cstdint>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/sender.h"
#include "protocol/verbs/work_request.h"
#include "protocol/wire/psn.h"

namespace verbsd::roce {

// Sends `count` packets of a SEND or WRITE on a connected QP, from its packet number `index`, which
// gets `psn`. Returns how many it sent: fewer if the data was out of reach, which fails the
// request. They go on `leg`, if there is one.
uint32_t SendSegments(QueuePair& qp, verbs::SendRequest& request, uint32_t index, uint32_t count,
                      wire::Psn psn, bulk::Sender* leg = nullptr);

}  // namespace verbsd::roce
