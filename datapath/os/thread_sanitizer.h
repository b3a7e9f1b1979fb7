#pragma once

// DPDK's rings and locks order memory in ways that ThreadSanitizer cannot see. These annotations
// tell it that all that precedes a release is visible after a later acquire of the same address.
// It must also be told when a thread switches stacks.

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

namespace verbsd::datapath {

#ifdef __SANITIZE_THREAD__
#define VERBSD_NO_SANITIZE_THREAD [[gnu::no_sanitize_thread]]
inline constexpr bool kThreadSanitizer = true;
inline void AnnotateRelease(void* address) { __tsan_release(address); }
inline void AnnotateAcquire(void* address) { __tsan_acquire(address); }
inline void* AnnotateNewFiber() { return __tsan_create_fiber(0); }
[[gnu::always_inline]] inline void AnnotateFiberSwitch(void*& from, void* to) {
  from = __tsan_get_current_fiber();
  __tsan_switch_to_fiber(to, 0);
}
#else
#define VERBSD_NO_SANITIZE_THREAD
inline constexpr bool kThreadSanitizer = false;
inline void AnnotateRelease(void* /*address*/) {}
inline void AnnotateAcquire(void* /*address*/) {}
inline void* AnnotateNewFiber() { return nullptr; }
inline void AnnotateFiberSwitch(void*& /*from*/, void* /*to*/) {}
#endif

}  // namespace verbsd::datapath
