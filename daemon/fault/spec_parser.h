#pragma once

#include <string>

#include "datapath/fault/spec.h"

namespace verbsd::daemon {

// Parses a SPEC such as "drop=5%,seed=7". Throws config::BadValue, which names the word at fault.
datapath::FaultSpec ParseFaultSpec(const std::string& text);

}  // namespace verbsd::daemon
