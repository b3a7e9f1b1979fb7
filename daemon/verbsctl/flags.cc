#include "daemon/verbsctl/flags.h"

#include <algorithm>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "config/values.h"

namespace verbsd::verbsctl {

Flags::Flags(Arguments arguments, const std::vector<std::string>& known, Words words) {
  const std::string command = arguments.front();
  const auto knows = [&](const std::string& flag) { return std::ranges::count(known, flag) != 0; };
  for (size_t i = 1; i < arguments.size(); ++i) {
    const std::string word = arguments[i];
    const std::string flag = word.substr(0, word.find('='));
    if (words == Words::kProgram && (word == "--" || !word.starts_with('-'))) {
      program_ = arguments.subspan(word == "--" ? i + 1 : i);
      return;
    }
    if (knows(flag + "=")) {
      if (flag == word && ++i == arguments.size()) throw UsageError(flag + " needs a value");
      values_[flag].push_back(flag == word ? arguments[i] : word.substr(flag.size() + 1));
    } else if (knows(word)) {
      values_[word].emplace_back();
    } else if (words == Words::kOne && word_.empty() && !word.starts_with('-')) {
      word_ = word;
    } else {
      throw UsageError(std::string(command).append(" does not take '").append(word) + "'");
    }
  }
}

std::vector<std::string> Flags::All(const std::string& flag) const {
  return Has(flag) ? values_.at(flag) : std::vector<std::string>{};
}

std::optional<uint32_t> Flags::Number(const std::string& flag) const {
  if (!Has(flag)) return std::nullopt;
  const std::string text = Text(flag);
  uint32_t number = 0;
  const bool valid =
      text.starts_with("0x") ? absl::SimpleHexAtoi(text, &number) : absl::SimpleAtoi(text, &number);
  if (!valid || number == 0) throw UsageError(flag + " takes a number from 1, not '" + text + "'");
  return number;
}

std::optional<Duration> Flags::Time(const std::string& flag) const {
  if (!Has(flag)) return std::nullopt;
  const std::string text = Text(flag);
  const bool bare = !text.empty() && absl::ascii_isdigit(text.back());
  try {
    return config::ParseTime(bare ? text + "s" : text, std::chrono::milliseconds(10));
  } catch (const config::BadValue& mistake) {
    throw UsageError(flag + " " + mistake.what());
  }
}

}  // namespace verbsd::verbsctl
