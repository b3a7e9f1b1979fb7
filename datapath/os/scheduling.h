#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "protocol/time.h"

namespace verbsd::datapath {

// Returns the CPUs that the calling thread may run on.
std::vector<int> AllowedCpus();

void PinToCpu(int cpu);

// Applications spin, often on the daemon's core. A thread that has to wait out their time slice
// takes a thousand times longer to answer than one that preempts them. This asks for a short slice,
// and for the given niceness if the process may have it.
void PreemptApplications(int wanted_nice);

// Has the calling thread's timeouts expire on time, and not up to 50 microseconds late.
void SharpenTimeouts();

// Sleeps until another process changes `word` and wakes its futex, or `timeout` has passed.
// It returns whether another thread ended the wait.
bool WaitWhile(std::atomic<uint32_t>& word, uint32_t value, Duration timeout);

}  // namespace verbsd::datapath
