#include "protocol/iwarp/transit.h"

#include <algorithm>
#include <utility>

namespace verbsd::iwarp {
namespace {

constexpr Duration kFirstRetransmission = std::chrono::milliseconds(1);
constexpr Duration kLongestBackoff = std::chrono::milliseconds(100);

verbs::Traffic TrafficOf(wire::RdmapOpcode opcode) {
  using enum wire::RdmapOpcode;
  switch (opcode) {
    case kWrite:
    case kImmediate:
    case kImmediateSolicited:
      return verbs::Traffic::kWrite;
    case kReadRequest:
    case kReadResponse:
      return verbs::Traffic::kRead;
    case kAtomicRequest:
    case kAtomicResponse:
      return verbs::Traffic::kAtomic;
    case kTerminate:
      return verbs::Traffic::kOther;
    default:
      return verbs::Traffic::kSend;
  }
}

}  // namespace

// The bytes of a lost FPDU are framed already, so a later attempt cannot corrupt them.
void Transit::Advance(Time now) {
  now_ = now;
  if (now < due_) return;
  for (const Fpdu& fpdu : std::exchange(lost_, {})) Attempt(now, fpdu);
}

bool Transit::Add(Time start, wire::RdmapOpcode opcode, size_t size) {
  if (lost_.empty()) lost_since_ = now_;
  return Attempt(start, {TrafficOf(opcode), size});
}

// To wait for as long as the silence has lasted doubles the timeout each time (RFC 6298 5.5).
bool Transit::Attempt(Time start, const Fpdu& fpdu) {
  verbs::Fate fate = faults_.OnFpdu(start, direction_, fpdu.traffic, fpdu.size);
  if (fate.lost) {
    lost_.push_back(fpdu);
    fate.due = now_ + std::clamp(silence(), kFirstRetransmission, kLongestBackoff);
  } else if (fate.reordered || fate.marked) {
    fate.due += verbs::kReorderTime;
  }
  due_ = std::max(due_, fate.due);
  return fate.corrupted;
}

}  // namespace verbsd::iwarp
