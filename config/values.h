#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

// Parsers and formatters for the values of flags and config keys.
namespace verbsd::config {

// An error in the settings. The message says where it is.
class Error : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An error on the command line.
class UsageError : public Error {
  using Error::Error;
};

// The catcher puts the setting's name before the message: "takes a number from 1 to 32".
class BadValue : public std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Calls `parse`, and turns its BadValue into a UsageError that names `flag`.
void WithFlagName(const std::string& flag, const auto& parse) {
  try {
    parse();
  } catch (const BadValue& error) {
    throw UsageError(flag + " " + error.what());
  }
}

// Each parser throws BadValue. Choices and units may be in any letter case.

// Returns the index of the choice.
size_t ParseChoice(const std::string& text, std::span<const char* const> choices);
bool ParseSwitch(const std::string& text);
uint64_t ParseNumber(const std::string& text, uint64_t min, uint64_t max);
// Returns bytes. K to T and KiB to TiB are powers of 1024, and kB to TB are powers of 1000.
uint64_t ParseSize(const std::string& text);
std::chrono::milliseconds ParseTime(const std::string& text, std::chrono::milliseconds min);
// Returns ADDRESS:PORT, on loopback if only a port is given, or an empty string for "off".
std::string ParseEndpoint(const std::string& text);
std::string ParseDeviceName(const std::string& text);
std::string ParseInterfaceName(const std::string& text);

std::string FormatSize(uint64_t bytes);
std::string FormatTime(std::chrono::milliseconds time);

// Returns the candidate that `word` most likely meant. There must be at least one.
std::string Nearest(const std::string& word, const std::vector<std::string>& candidates);

}  // namespace verbsd::config
