#pragma once

// A build with a sanitizer includes this first. Abseil's hash tables would otherwise change their
// layout and poison their free slots, while the part of them in its libraries does neither.
#include <absl/base/config.h>

#undef ABSL_HAVE_ADDRESS_SANITIZER
