#pragma once

#include <cassert>

// Checks an invariant of our own, in sanitizer builds and in the simulator. Never assert on what a
// peer or a client controls: bad input must fail one QP, and not the daemon.
#ifdef VERBSD_ASSERTIONS
#define VERBSD_ASSERT(condition) assert(condition)
#else
#define VERBSD_ASSERT(condition) static_cast<void>(sizeof(condition))
#endif
