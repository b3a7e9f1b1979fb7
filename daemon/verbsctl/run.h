#pragma once

#include <string>

#include "daemon/verbsctl/commands.h"

namespace verbsd::verbsctl {

// Does what Run does. `subject` is the program that needs the shim, which a shell may be to start.
int RunUnderShim(const Options& options, const std::string& subject);

}  // namespace verbsd::verbsctl
