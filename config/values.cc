#include "config/values.h"

#include <arpa/inet.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <numeric>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_replace.h>
#include <absl/time/time.h>

namespace verbsd::config {
namespace {

constexpr std::chrono::milliseconds kMaxTime = std::chrono::hours(1);
constexpr size_t kMaxDeviceName = 63;  // IBV_SYSFS_NAME_MAX, less the terminating null.

[[noreturn]] void ThrowExpected(const std::string& text, const auto&... what) {
  throw BadValue(absl::StrCat("takes ", what..., ", not '", text, "'"));
}

std::string Normalize(const std::string& text) {
  return absl::AsciiStrToLower(absl::StrReplaceAll(text, {{" ", ""}}));
}

size_t LevenshteinDistance(const std::string& from, const std::string& to) {
  std::vector<size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    size_t diagonal = row[0]++;
    for (size_t i = 1; i < row.size(); ++i) {
      const size_t replaced = diagonal + (absl::ascii_tolower(letter) != to[i - 1]);
      diagonal = row[i];
      row[i] = std::min({replaced, row[i] + 1, row[i - 1] + 1});
    }
  }
  return row.back();
}

// Returns zero for an unknown unit.
uint64_t BytesPerUnit(const std::string& unit) {
  if (unit.empty() || unit == "b") return 1;
  uint64_t binary = 1, decimal = 1;
  for (const std::string prefix : {"k", "m", "g", "t"}) {
    binary *= 1024;
    decimal *= 1000;
    if (unit == prefix || unit == prefix + "i" || unit == prefix + "ib") return binary;
    if (unit == prefix + "b") return decimal;
  }
  return 0;
}

}  // namespace

std::string Nearest(const std::string& word, const std::vector<std::string>& candidates) {
  // A candidate that contains the word wins, whatever its edit distance.
  return *std::ranges::min_element(candidates, {}, [&](const std::string& candidate) {
    const bool abbreviates = word.size() > 2 && absl::StrContains(candidate, Normalize(word));
    return std::pair(!abbreviates, LevenshteinDistance(word, candidate));
  });
}

size_t ParseChoice(const std::string& text, std::span<const char* const> choices) {
  const std::string word = absl::StrReplaceAll(Normalize(text), {{"-", "_"}});
  const auto found = std::ranges::find_if(choices, [&](const char* one) { return word == one; });
  if (found != choices.end()) return found - choices.begin();
  throw BadValue(absl::StrCat("does not take '", text, "': the nearest is '",
                              Nearest(text, {choices.begin(), choices.end()}), "', of ",
                              absl::StrJoin(choices, ", ")));
}

bool ParseSwitch(const std::string& text) {
  static constexpr std::array kWords{"true", "false", "on", "off", "yes", "no", "1", "0"};
  return ParseChoice(text, kWords) % 2 == 0;
}

uint64_t ParseNumber(const std::string& text, uint64_t min, uint64_t max) {
  uint64_t number = 0;
  if (absl::SimpleAtoi(text, &number) && number >= min && number <= max) return number;
  if (max == UINT64_MAX) ThrowExpected(text, "a whole number from ", min, " up");
  ThrowExpected(text, "a whole number from ", min, " to ", max);
}

uint64_t ParseSize(const std::string& text) {
  const std::string word = Normalize(text);
  const std::string digits = word.substr(0, word.find_first_not_of("0123456789."));
  const auto unit = static_cast<double>(BytesPerUnit(word.substr(digits.size())));
  // In some locales 1.000 means one thousand, so such a number is rejected.
  const size_t point = digits.find('.');
  const bool ambiguous = point != digits.npos && (unit == 1 || digits.size() - point > 3);
  double count = 0;
  if (unit == 0 || ambiguous || !absl::SimpleAtod(digits, &count) || count * unit >= 0x1p63) {
    ThrowExpected(text, "a size such as 512MiB or 1.5GB");
  }
  return static_cast<uint64_t>(count * unit);
}

std::string FormatSize(uint64_t bytes) {
  static constexpr std::array kUnits{"B", "KiB", "MiB", "GiB", "TiB"};
  size_t unit = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && unit + 1 < kUnits.size(); bytes /= 1024) ++unit;
  return absl::StrCat(bytes, kUnits[unit]);
}

std::chrono::milliseconds ParseTime(const std::string& text, std::chrono::milliseconds min) {
  absl::Duration parsed;
  const bool valid = absl::ParseDuration(
      absl::StrReplaceAll(Normalize(text), {{"min", "m"}, {"sec", "s"}}), &parsed);
  const std::chrono::milliseconds time = absl::ToChronoMilliseconds(parsed);
  if (valid && time >= min && time <= kMaxTime) return time;
  ThrowExpected(text, "a time with its unit, such as 500ms or 30s, from ", FormatTime(min), " to ",
                FormatTime(kMaxTime));
}

std::string FormatTime(std::chrono::milliseconds time) {
  return absl::FormatDuration(absl::FromChrono(time));
}

std::string ParseEndpoint(const std::string& text) {
  const std::string word = Normalize(text);
  if (word == "off" || word == "false") return "";
  const size_t colon = word.rfind(':');
  std::string host = colon == word.npos ? "" : word.substr(0, colon);
  if (host.empty() || host == "localhost") host = "127.0.0.1";
  // Debian builds the HTTP server without IPv6.
  in_addr address{};
  uint32_t port = 0;
  if (inet_pton(AF_INET, host.c_str(), &address) != 1 ||
      !absl::SimpleAtoi(word.substr(colon + 1), &port) || port == 0 || port > UINT16_MAX) {
    ThrowExpected(text, "a port, IPV4:PORT or off");
  }
  return absl::StrCat(host, ":", port);
}

// The name becomes a sysfs directory, a Prometheus label and an entry in VERBSD_DEVICES.
std::string ParseDeviceName(const std::string& text) {
  const auto valid = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("_.-", c); };
  if (!absl::ascii_isalnum(text[0]) || text.size() > kMaxDeviceName ||
      !std::ranges::all_of(text, valid)) {
    ThrowExpected(text, "a name such as rxe0, of up to ", kMaxDeviceName,
                  " letters, digits, '_', '.' and '-'");
  }
  return text;
}

std::string ParseInterfaceName(const std::string& text) {
  const auto valid = [](char c) { return absl::ascii_isgraph(c) && !absl::StrContains("/:,", c); };
  if (text.empty() || text.size() >= IFNAMSIZ || !std::ranges::all_of(text, valid)) {
    ThrowExpected(text, "the name of one interface, as `ip link` lists them");
  }
  return text;
}

}  // namespace verbsd::config
