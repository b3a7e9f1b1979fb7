#pragma once

namespace verbsd {

// Why a step on the packet path failed, or empty if it did not. A caller names it, so that the
// sense of the test shows: `if (const Drop drop = ...)`.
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
