#pragma once

#include <vector>

namespace verbsd::datapath {

// Returns the CPUs that the calling thread may run on.
std::vector<int> AllowedCpus();

void PinToCpu(int cpu);

// Applications spin, often on the daemon's core. A thread that has to wait out their time slice
// takes a thousand times longer to answer than one that preempts them. This asks for a short slice,
// and for the given niceness if the process may have it.
void PreemptApplications(int wanted_nice);

}  // namespace verbsd::datapath
