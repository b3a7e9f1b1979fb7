#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::roce {

// Decides whether an ACK is delayed until the application replies. An ACK sent alone delays that
// reply and wakes the peer twice, so after a streak of prompt replies the two are sent together.
// IBTA 9.7.5.1.6 sets no time for an ACK, and the delay is far below the advertised kAckDelay.
class AckHold {
 public:
  static constexpr Duration kMaxReplyDelay = std::chrono::microseconds(250);
  static constexpr Duration kMaxHold = std::chrono::milliseconds(1);
  static constexpr uint32_t kInitialStreak = 32;

  bool is_holding() const { return awaiting_reply() && streak_ >= streak_needed_; }
  Time deadline() const { return is_holding() ? received_at_ + kMaxHold : kNever; }

  // A one-packet message has arrived at an otherwise idle QP.
  void OnSingleMessage(Time now) {
    if (awaiting_reply()) streak_ = 0;
    received_at_ = now;
  }

  void OnReply(Time now) {
    if (!awaiting_reply()) return;
    const bool prompt = now - std::exchange(received_at_, kNever) <= kMaxReplyDelay;
    // Any program is descheduled now and then, so one late reply is forgiven.
    streak_ = prompt ? streak_ + 1 : streak_ - std::min(streak_, kInitialStreak / 2);
    if (streak_ <= streak_needed_ + kInitialStreak) return;
    // While holding pays, the penalty for earlier failures wears off.
    streak_needed_ = std::max(streak_needed_ - streak_needed_ / 16, kInitialStreak);
    streak_ = streak_needed_ + kInitialStreak / 2;
  }

  // Ends the streak, because the traffic is not request and reply.
  void Release() {
    streak_ = 0;
    received_at_ = kNever;
  }

  // As Release, but an ACK that was held in vain makes the required streak 8 times as long.
  void BackOff() {
    if (is_holding()) streak_needed_ = std::min(8 * streak_needed_, kMaxStreak);
    Release();
  }

 private:
  static constexpr uint32_t kMaxStreak = 1 << 14;

  bool awaiting_reply() const { return received_at_ != kNever; }

  Time received_at_ = kNever;
  uint32_t streak_ = 0;
  uint32_t streak_needed_ = kInitialStreak;
};

}  // namespace verbsd::roce
