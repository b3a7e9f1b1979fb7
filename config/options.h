#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "config/settings.h"
#include "config/values.h"

// The one list of settings, from which come the file's keys and the flags alike.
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
