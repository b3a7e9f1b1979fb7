#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <utility>

#include "protocol/time.h"

namespace verbsd::roce {

// Decides whether an ACK is delayed until the application replies. An ACK sent alone delays that
// reply and wakes the peer twice, so while replies are prompt the two are sent together.
// IBTA 9.7.5.1.6 sets no time for an ACK, and the delay is far below the advertised kAckDelay.
class AckHold {
 public:
  static constexpr Duration kMaxReplyDelay = std::chrono::microseconds(250);
  static constexpr Duration kMaxHold = std::chrono::milliseconds(1);
  // Each prompt reply earns one credit, and ACKs are held from this many on.
  static constexpr int kCreditNeeded = 32;

  bool is_holding() const { return awaiting_reply() && credit_ >= kCreditNeeded; }
  Time deadline() const { return is_holding() ? received_at_ + kMaxHold : kNever; }

  // A one-packet message has arrived at an otherwise idle QP.
  void OnSingleMessage(Time now) {
    OnNoReply();
    received_at_ = now;
  }

  void OnReply(Time now) {
    if (!awaiting_reply() || now - received_at_ > kMaxReplyDelay) return OnNoReply();
    credit_ = std::min(credit_ + 1, kMaxCredit);
    received_at_ = kNever;
  }

  // Holding the last message's ACK was in vain, or would have been.
  void OnNoReply() {
    if (awaiting_reply()) credit_ = std::max(credit_ - kPenalty, kMinCredit);
    received_at_ = kNever;
  }

  // The traffic is not request and reply.
  void Release() {
    credit_ = std::min(credit_, 0);
    received_at_ = kNever;
  }

 private:
  // A hold in vain costs about as much time as this many good ones save.
  static constexpr int kPenalty = 48;
  static constexpr int kMaxCredit = 256;
  static constexpr int kMinCredit = -128;

  bool awaiting_reply() const { return received_at_ != kNever; }

  Time received_at_ = kNever;
  int credit_ = 0;
};

}  // namespace verbsd::roce
