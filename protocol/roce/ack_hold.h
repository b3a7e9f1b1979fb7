#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::roce {

// Decides whether an ACK waits for the application's answer. Sent alone it delays that answer, and
// wakes the peer a second time. So once an application has answered a row of messages promptly,
// the two leave together. Each wait in vain calls for a much longer row.
class AckHold {
 public:
  static constexpr Duration kPrompt = std::chrono::microseconds(100);
  static constexpr Duration kLongest = std::chrono::milliseconds(1);
  static constexpr uint32_t kFirstRow = 32;

  bool is_holding() const { return awaiting_answer() && row_ >= row_needed_; }
  Time deadline() const { return is_holding() ? asked_at_ + kLongest : kNever; }

  // One packet has come, a whole message, to a QP with nothing else to do.
  void OnLoneMessage(Time now) {
    if (awaiting_answer()) row_ = 0;
    asked_at_ = now;
  }

  void OnAnswer(Time now) {
    if (!awaiting_answer()) return;
    const bool prompt = now - std::exchange(asked_at_, kNever) <= kPrompt;
    row_ = prompt ? std::min(row_ + 1, row_needed_) : 0;
  }

  // The traffic is of another kind.
  void Release() {
    row_ = 0;
    asked_at_ = kNever;
  }

  void GiveUp() {
    if (is_holding()) row_needed_ = std::min(8 * row_needed_, kLongestRow);
    Release();
  }

 private:
  static constexpr uint32_t kLongestRow = 1 << 14;

  bool awaiting_answer() const { return asked_at_ != kNever; }

  Time asked_at_ = kNever;
  uint32_t row_ = 0;
  uint32_t row_needed_ = kFirstRow;
};

}  // namespace verbsd::roce
