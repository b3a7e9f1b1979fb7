#pragma once

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <set>
#include <string_view>

#include <gtest/gtest.h>

#include "protocol/counters.h"

namespace verbsd::sim {

// If VERBSD_SIM_COUNTERS is set, the destructor prints the name of each nonzero counter, once per
// process. tests/test_programs.py collects the names.
struct ReportedCounters : PortCounters {
  ~ReportedCounters() {
    if (std::getenv("VERBSD_SIM_COUNTERS") == nullptr) return;
    static std::set<std::string_view> reported;
    ForEach([](const CounterInfo& info, uint64_t value) {
      if (value > 0 && reported.insert(info.name).second) {
        std::cout << "moved " << info.name << '\n';
      }
    });
  }
};

// Shows that a randomised test reached the rare paths that these counters count.
inline void ExpectNonzero(const PortCounters& total, std::initializer_list<PortCounter> counters) {
  for (const PortCounter counter : counters) {
    EXPECT_GT(total[counter], 0) << kPortCounterInfo[static_cast<size_t>(counter)].name;
  }
}

}  // namespace verbsd::sim
