#pragma once

#include <cstdint>
#include <optional>

#include "protocol/roce/congestion/dcqcn.h"
#include "protocol/time.h"

namespace verbsd::roce {

// A token bucket that holds a QP to DCQCN's rate. Before the first CNP, and once the rate has
// recovered, it only measures the rate.
class Pacer {
 public:
  void OnCnp(Time now);

  // Returns how many of `budget` packets may be sent now.
  uint32_t Allow(Time now, uint32_t budget) { return control_ ? Refill(now, budget) : budget; }
  void OnSent(Time now, uint32_t packets);

  // Returns when a QP that has run out of tokens may send again.
  Time deadline() const { return resume_at_; }
  void OnDeadline() { resume_at_ = kNever; }

 private:
  uint32_t Refill(Time now, uint32_t budget);

  std::optional<Dcqcn> control_;
  double tokens_ = 0;
  Time refilled_{};
  Time resume_at_ = kNever;

  // These measure the QP's rate over the previous interval and the current one.
  double last_rate_ = 0;
  Time interval_start_{};
  uint32_t interval_packets_ = 0;
};

}  // namespace verbsd::roce
