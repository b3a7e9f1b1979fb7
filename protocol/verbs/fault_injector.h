#pragma once

#include <infiniband/verbs.h>

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/failure.h"
#include "protocol/time.h"
#include "protocol/verbs/work_request.h"

namespace verbsd::verbs {

enum class Direction : uint8_t { kOut, kIn };

// What a packet or a WR is for. A response belongs to the operation that it answers.
enum class Traffic : uint8_t { kSend, kWrite, kRead, kAtomic, kAck, kReceive, kOther };

// What the network is to do with one packet.
struct Fate {
  Time due{};  // It is not to pass before this time.
  bool lost = false;
  bool corrupted = false;
  bool duplicated = false;
  bool reordered = false;
  bool marked = false;  // With ECN's Congestion Experienced.
};

// How much longer a reordered packet takes than those around it.
inline constexpr Duration kReorderTime = std::chrono::milliseconds(1);

inline constexpr const char* kInjectedFault = "a fault was injected";

// Decides which of a QP's WRs and FPDUs meet the faults that its user has asked for. A QP that has
// no faults has no injector.
class FaultInjector {
 public:
  virtual ~FaultInjector() = default;

  // Returns the status that the QP's next send WR is to have. If there is none, the WR must wait:
  // for those in progress to complete, or else for the QP to be woken.
  virtual std::optional<ibv_wc_status> OnSend(const SendRequest& request,
                                              bool is_behind_others) = 0;
  virtual Failure<ibv_wc_status> OnReceive() = 0;
  virtual Fate OnFpdu(Time now, Direction direction, Traffic traffic, size_t size) = 0;
};

}  // namespace verbsd::verbs
