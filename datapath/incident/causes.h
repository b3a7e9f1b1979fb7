#pragma once

#include <infiniband/verbs.h>

#include <string>

#include "protocol/evidence.h"
#include "protocol/wire/ip_address.h"

namespace verbsd::datapath {

// How the log and `verbsctl doctor` put a cause. docs/troubleshooting.md has a row for each name.
struct CauseText {
  const char* name;
  const char* finding;
  const char* remedy;  // ADDRESS stands for the peer's.

  std::string RemedyFor(const wire::IpAddress& peer) const;
};

CauseText TextOf(Cause cause);
// Returns the cause that an error status implies by itself.
Cause CauseOf(ibv_wc_status status);
// Returns the one that the errno of a refused call implies.
Cause CauseOfRefusal(int error);

}  // namespace verbsd::datapath
