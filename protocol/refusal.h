#pragma once

#include <system_error>

#include <absl/strings/str_cat.h>

namespace verbsd {

// Ends a command: the application gets the errno, and the log gets the reason. The packet path
// never throws, and returns a Failure instead.
[[noreturn]] void Refuse(int error, const auto&... why) {
  throw std::system_error(error, std::generic_category(), absl::StrCat(why...));
}

}  // namespace verbsd
