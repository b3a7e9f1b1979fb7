#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "protocol/time.h"

namespace verbsd::daemon {

// Remembers when each of some totals last rose, so that old trouble does not look current.
class Recency {
 public:
  struct Total {
    uint64_t value = 0;
    Time rose{};
  };

  void Sample(Time now, const std::string& name, uint64_t value) {
    if (value != 0 && totals_[name].value != value) totals_[name] = {value, now};
  }
  // Has only the totals that are above zero.
  const std::map<std::string, Total>& totals() const { return totals_; }

 private:
  std::map<std::string, Total> totals_;
};

}  // namespace verbsd::daemon
