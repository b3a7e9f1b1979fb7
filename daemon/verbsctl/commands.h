#pragma once

#include <filesystem>

#include "daemon/verbsctl/flags.h"

// Each command returns its exit status, or throws.
namespace verbsd::verbsctl {

// Returns only on failure, with the status that a shell would give.
int Run(Arguments arguments);

int Status(Arguments arguments);
int Counters(Arguments arguments);
int Res(Arguments arguments);
int Top(Arguments arguments);
int Capture(Arguments arguments);
int Debug(Arguments arguments);
int Doctor(Arguments arguments);

// The shim that was built or installed with this program.
std::filesystem::path FindShim();

}  // namespace verbsd::verbsctl
