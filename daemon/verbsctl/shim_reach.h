#pragma once

#include <filesystem>
#include <string>

namespace verbsd::verbsctl {

// Says on standard error why LD_PRELOAD cannot load `shim` into the program that execvp would find
// for `name`. It says nothing if the shim will be loaded, or if the files do not tell.
void WarnIfShimCannotReach(const std::string& name, const std::filesystem::path& shim);

}  // namespace verbsd::verbsctl
