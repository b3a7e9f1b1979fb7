#pragma once

namespace verbsd::abi {

// GCC links ASan as a shared library, which exits unless it is loaded first, lest another library
// hide its functions. The shim hides none, since each of its wrappers calls the next definition.
inline constexpr const char* kAsanOptions = "verify_asan_link_order=0";

}  // namespace verbsd::abi
