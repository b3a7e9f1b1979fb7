#pragma once

#include <system_error>

#include <absl/strings/str_cat.h>

namespace verbsd {

// Ends a command: the application gets the errno, and the log gets the reason.
[[noreturn]] void Refuse(int error, const auto&... why) {
  throw std::system_error(error, std::generic_category(), absl::StrCat(why...));
}

// The packet path never throws. It returns why a step failed, which is empty if it did not. A
// caller names the result, so that the sense of the test shows: `if (const Drop drop = ...)`.
template <typename Why>
class [[nodiscard]] Failure {
 public:
  Failure() = default;
  Failure(Why why) : why_(why), failed_(true) {}

  explicit operator bool() const { return failed_; }
  const Why& operator*() const { return why_; }
  const Why* operator->() const { return &why_; }
  bool operator==(const Failure&) const = default;

 private:
  Why why_{};
  bool failed_ = false;
};

}  // namespace verbsd
