#pragma once

#include <cstdint>
#include <optional>

#include "protocol/roce/congestion/dcqcn.h"
#include "protocol/time.h"

namespace verbsd::roce {

// Spaces a QP's packets at the rate that congestion control allows. Until a CNP comes, and once the
// rate has recovered, it only counts them.
class Pacer {
 public:
  void OnCnp(Time now);

  // How much of `budget` may go now.
  uint32_t Allow(Time now, uint32_t budget) { return control_ ? Refill(now, budget) : budget; }
  void OnSent(Time now, uint32_t packets);

  // When a QP that has used up its allowance may go on.
  Time deadline() const { return resume_at_; }
  void OnDeadline() { resume_at_ = kNever; }

 private:
  uint32_t Refill(Time now, uint32_t budget);

  std::optional<Dcqcn> control_;
  double tokens_ = 0;
  Time refilled_{};
  Time resume_at_ = kNever;

  // The rate that the QP has had: over the last interval, and so far in this one.
  double last_rate_ = 0;
  Time interval_start_{};
  uint32_t interval_packets_ = 0;
};

}  // namespace verbsd::roce
