#pragma once

#include <span>
#include <string_view>

#include "config/file.h"

namespace verbsd::config {

class UsageError : public Error {
 public:
  using Error::Error;
};

struct CommandLine {
  enum class Action : uint8_t { kServe, kCheck, kHelp, kVersion };

  Action action = Action::kServe;
  Settings settings;
};

// Parses verbsd's arguments, without the program name, and reads the config file that they name or
// imply. Throws Error.
CommandLine ParseCommandLine(std::span<const std::string_view> arguments,
                             const std::string& default_file = kDefaultFile);

std::string_view Usage();

}  // namespace verbsd::config
