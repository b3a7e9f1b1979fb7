#pragma once

#include <unistd.h>

#include <string_view>

// LD_PRELOAD, LD_AUDIT and the dynamic loader's other variables are meant for the user's program,
// and name libraries that were built for the system's glibc. So the bundle's launcher renames them,
// and verbsctl gives them back their names before it runs that program.
namespace verbsd::verbsctl {

inline constexpr std::string_view kLoaderPrefix = "LD_";
inline constexpr std::string_view kHiddenPrefix = "VERBSD_HIDDEN_";

inline void RevealLoaderVariables() {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    if (std::string_view(*variable).starts_with(kHiddenPrefix)) *variable += kHiddenPrefix.size();
  }
}

}  // namespace verbsd::verbsctl
