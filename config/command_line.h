#pragma once

#include <span>
#include <stdexcept>
#include <string_view>

#include "config/settings.h"

namespace verbsd::config {

class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct CommandLine {
  enum class Action : uint8_t { kServe, kHelp, kVersion };

  Action action = Action::kServe;
  Settings settings;
};

// Parses verbsd's arguments, without the program name. Throws UsageError.
CommandLine ParseCommandLine(std::span<const std::string_view> arguments);

std::string_view Usage();

}  // namespace verbsd::config
