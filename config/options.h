#pragma once

#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "config/settings.h"

// The one list of settings, from which come the file's keys and the flags alike.
namespace verbsd::config {

// A mistake in the settings, with where it is.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

struct Option {
  std::string key;                              // With its section: "logging.level".
  std::string flag;                             // Empty if only --set reaches it.
  std::function<void(const std::string&)> set;  // Throws BadValue.
  std::function<std::string()> show;            // As TOML.
};

// All but the devices. They refer to `settings`.
std::vector<Option> OptionsOf(Settings& settings);

// What to say of a key that none of them has.
std::string ExplainUnknownKey(const std::string& key, const std::vector<Option>& options);

// Checks the last device against itself and those before it. Throws BadValue.
void CheckLastDevice(std::span<const DeviceSettings> devices);

// As a config file with every key.
std::string Describe(Settings settings);

// Takes from `wanted` what can change while the daemon runs. Returns the keys that still differ.
std::vector<std::string> Reload(Settings& running, Settings wanted);

}  // namespace verbsd::config
