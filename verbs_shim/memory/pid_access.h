#pragma once

#include "verbs_shim/core/connection.h"

namespace verbsd::shim {

// Lets the daemon use process_vm_readv and process_vm_writev on this process, if this process could
// do the same to the daemon. If not, the daemon goes on using the memory descriptor alone.
void OfferAccessByPid(Connection& connection);

}  // namespace verbsd::shim
