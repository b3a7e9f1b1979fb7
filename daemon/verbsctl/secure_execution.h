#pragma once

#include <filesystem>

namespace verbsd::verbsctl {

// In secure-execution mode, the dynamic loader ignores a path in LD_PRELOAD: see ld.so(8). If this
// process would enter that mode by executing the binary, returns why, such as "is setuid".
// Otherwise returns null. A security module's reasons are not known.
const char* CauseOfSecureExecution(const std::filesystem::path& binary);

}  // namespace verbsd::verbsctl
