#pragma once

#include <span>
#include <string_view>

#include "config/options.h"

namespace verbsd::config {

inline constexpr const char* kDefaultFile = "/etc/verbsd/verbsd.toml";

// Both throw an Error whose message names the file and the line.
Settings LoadFile(const std::string& path);
Settings ParseFile(const std::string& path, std::string text);

struct CommandLine {
  Settings settings;
  // The output of --help, --version or --check-config. If there is any, verbsd prints it and exits.
  std::string output;
};

// Parses the arguments after the program name, and reads the file that they imply. Throws Error.
CommandLine ParseCommandLine(std::span<const std::string_view> arguments,
                             const std::string& default_file = kDefaultFile);

}  // namespace verbsd::config
