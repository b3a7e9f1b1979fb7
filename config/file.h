#pragma once

#include <string>

#include "config/options.h"

namespace verbsd::config {

inline constexpr const char* kDefaultFile = "/etc/verbsd/verbsd.toml";

// Both throw Error, which names the file and the line.
Settings LoadFile(const std::string& path);
Settings ParseFile(const std::string& path, std::string text);

}  // namespace verbsd::config
