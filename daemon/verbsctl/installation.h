#pragma once

#include <filesystem>

// Finds the other files of the installation, the bundle or the build tree that verbsctl is in.
namespace verbsd::verbsctl {

std::filesystem::path FindDaemon();
std::filesystem::path FindShim();

// Returns a path to the shim that LD_PRELOAD can hold, which may be a link made for the purpose.
std::filesystem::path FindPreloadableShim();

}  // namespace verbsd::verbsctl
