#pragma once

#include <infiniband/verbs.h>

#include "protocol/wire/terminate.h"

namespace verbsd::iwarp {

// An error that ends the connection with a Terminate.
struct Fault {
  wire::TermError error;
  const char* why;  // The likely cause, for the log.
  // The status of the receive WR in use. If it is the default, an asynchronous event is raised.
  ibv_wc_status receive_status = IBV_WC_WR_FLUSH_ERR;
};

inline constexpr Fault kUnmapped{wire::TermError::kDdpCatastrophic,
                                 "memory in a registered region is unmapped"};

}  // namespace verbsd::iwarp
