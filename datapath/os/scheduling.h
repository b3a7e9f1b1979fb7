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

// Most distributions schedule each session as a group, and a thread's niceness then counts only
// within its own (sched(7), "The autogroup feature"). If this process leads a session, this asks
// for the given niceness for the whole of it.
void PreemptOtherSessions(int wanted_nice);

// Has the calling thread's timeouts expire on time, and not up to 50 microseconds late.
void SharpenTimeouts();

// Sleeps until another process wakes the futex of `word`, and returns true, or until `timeout`.
bool WaitWhile(std::atomic<uint32_t>& word, uint32_t value, Duration timeout);

}  // namespace verbsd::datapath
