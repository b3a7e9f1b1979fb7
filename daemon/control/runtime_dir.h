#pragma once

#include <filesystem>

#include "datapath/os/posix.h"

namespace verbsd::daemon {

// Creates a runtime folder, or checks that one which exists is this user's: whoever owns it can
// pose as the daemon. A new private one is closed to other users.
void MakeRuntimeDir(const std::filesystem::path& dir, bool is_private);

// VERBSD_RUNTIME_DIR, or the system's folder if this user may write it, or else the user's own.
std::filesystem::path ChooseRuntimeDir(bool is_private);

// Tells clients whom the daemon that has locked this folder serves.
void WriteScope(const std::filesystem::path& dir, bool is_private);

// Makes this process the one daemon of a folder, for as long as it keeps the result. Empty if
// another is.
UniqueFd LockRuntimeDir(const std::filesystem::path& dir);

}  // namespace verbsd::daemon
