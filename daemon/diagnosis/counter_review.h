#pragma once

#include "datapath/net/worker_interface.h"

namespace verbsd::daemon {

// Files an incident for each kind of drop that has risen, among those that only a counter shows:
// they happen below the QPs, where no sender or program is known.
void ReviewCounters(const datapath::Counters& before, const datapath::Counters& after,
                    datapath::IncidentDesk& desk);

}  // namespace verbsd::daemon
