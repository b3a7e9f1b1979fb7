#pragma once

// DPDK's rings and locks order memory in ways that ThreadSanitizer cannot see. These tell it what
// they do: all that a thread did before a release is visible after a later acquire of the same
// address.

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#define VERBSD_ORDERS_ITSELF [[gnu::no_sanitize_thread]]
#else
#define VERBSD_ORDERS_ITSELF
#endif

namespace verbsd::datapath {

#ifdef __SANITIZE_THREAD__
inline constexpr bool kThreadSanitizer = true;
inline void AnnotateRelease(void* address) { __tsan_release(address); }
inline void AnnotateAcquire(void* address) { __tsan_acquire(address); }
#else
inline constexpr bool kThreadSanitizer = false;
inline void AnnotateRelease(void* /*address*/) {}
inline void AnnotateAcquire(void* /*address*/) {}
#endif

}  // namespace verbsd::datapath
