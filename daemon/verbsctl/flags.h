#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "protocol/time.h"

namespace verbsd::verbsctl {

class UsageError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A command's name and the words after it, followed in memory by a null.
using Arguments = std::span<char*>;

// One command's flags. Everything here throws UsageError.
class Flags {
 public:
  // How far flags go.
  enum class Words : uint8_t { kNone, kOne, kProgram };

  // In `known`, a flag that takes a value ends with '='.
  Flags(Arguments arguments, const std::vector<std::string>& known, Words words = Words::kNone);

  bool Has(const std::string& flag) const { return values_.contains(flag); }
  std::vector<std::string> All(const std::string& flag) const;
  // The last, or nothing.
  std::string Text(const std::string& flag) const { return Has(flag) ? All(flag).back() : ""; }
  // Decimal, or hexadecimal after 0x.
  std::optional<uint32_t> Number(const std::string& flag) const;
  // A bare number is in seconds.
  std::optional<Duration> Time(const std::string& flag) const;

  // The word that is no flag, if there is one.
  const std::string& word() const { return word_; }
  Arguments program() const { return program_; }

 private:
  std::map<std::string, std::vector<std::string>> values_;
  std::string word_;
  Arguments program_;
};

}  // namespace verbsd::verbsctl
