#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "config/settings.h"
#include "config/values.h"

// The table of settings, which defines the config file's keys, verbsd's flags and its --help.
namespace verbsd::config {

// Converts one field of Settings from and to text.
struct Value {
  std::string syntax;  // What --help shows after the flag. Empty if the flag needs no value.
  std::function<void(const std::string&)> set;  // Throws BadValue.
  std::function<std::string()> show;            // Returns TOML.
};

struct Option {
  std::string key;          // Includes the section: "logging.level".
  std::string flag;         // Empty if only --set reaches the key from the command line.
  std::string description;  // For --help.
  Value value;
};

// Returns every option outside [[device]]. The options hold references into `settings`.
std::vector<Option> OptionsOf(Settings& settings);

// Returns the error message for a key that no option has.
std::string ExplainUnknownKey(const std::string& key, const std::vector<Option>& options);

// Checks that the last device is valid and conflicts with no earlier one. Throws BadValue.
void CheckLastDevice(std::span<const DeviceSettings> devices);

// Formats the settings as a config file that has every key.
std::string Describe(Settings settings);

// Copies the settings that can change at run time. Returns the keys that still differ.
std::vector<std::string> Reload(Settings& running, Settings wanted);

}  // namespace verbsd::config
