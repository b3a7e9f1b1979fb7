#pragma once

#include <infiniband/verbs.h>

#include "protocol/wire/terminate.h"

namespace verbsd::iwarp {

// Why we end a connection with a Terminate.
struct Fault {
  wire::TermError error;
  const char* why;  // The likely cause, for the log.
  // For the receive that the message was to fill. A fault that has none raises an event.
  ibv_wc_status receive_status = IBV_WC_WR_FLUSH_ERR;
};

inline constexpr Fault kUnmapped{wire::TermError::kDdpCatastrophic,
                                 "memory in a registered region is unmapped"};

}  // namespace verbsd::iwarp
