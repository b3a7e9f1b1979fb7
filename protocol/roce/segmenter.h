#pragma once

#include <cstdint>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/sender.h"
#include "protocol/verbs/work_request.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce {

// Sends `count` packets of a SEND or WRITE, on `leg` if given, starting with packet `index` as
// `psn`. Returns the packets sent: fewer after a bad L_Key or a memory fault, which fails the WR.
uint32_t SendSegments(QueuePair& qp, verbs::SendRequest& request, uint32_t index, uint32_t count,
                      wire::Psn psn, bulk::Sender* leg = nullptr);

}  // namespace verbsd::roce
