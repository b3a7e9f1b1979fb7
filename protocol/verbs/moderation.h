#pragma once

#include <cstdint>

#include "protocol/time.h"

namespace verbsd::verbs {

// An event is held until `count` completions have gathered or the first has waited for `period`.
struct Moderation {
  uint32_t count = 0;
  Duration period{};
};

// Dynamic interrupt moderation (DIM): it steps through the profiles while the completion rate
// improves, or, if that is steady, while the completions per event do.
class AdaptiveModeration {
 public:
  Moderation current() const;
  void OnEvent(Time now, uint64_t completions);

 private:
  struct Sample {
    double rate = 0;
    double per_event = 0;
  };

  void Adjust(const Sample& sample);

  int level_ = 0;
  int direction_ = 1;
  Sample previous_;
  Time started_{};
  uint32_t events_ = 0;
  uint64_t completions_ = 0;
};

}  // namespace verbsd::verbs
