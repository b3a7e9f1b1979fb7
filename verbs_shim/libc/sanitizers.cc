#include "verbs_shim/abi/sanitizers.h"

// ASan calls this as it starts, and then reads ASAN_OPTIONS.
extern "C" [[gnu::visibility("default")]] const char* __asan_default_options() {
  return verbsd::abi::kAsanOptions;
}
