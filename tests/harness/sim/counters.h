#pragma once

#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <set>
#include <string_view>

#include "protocol/counters.h"

namespace verbsd::sim {

// If VERBSD_SIM_COUNTERS is set, prints the name of each counter that moved, once in a process.
// tests/test_programs.py collects them.
struct ReportedCounters : PortCounters {
  ReportedCounters() = default;
  ReportedCounters(const ReportedCounters&) = delete;
  ReportedCounters& operator=(const ReportedCounters&) = delete;

  ~ReportedCounters() {
    if (std::getenv("VERBSD_SIM_COUNTERS") == nullptr) return;
    static std::set<std::string_view> reported;
    ForEach([](const CounterInfo& info, uint64_t value) {
      if (value > 0 && reported.insert(info.name).second)
        std::cout << "moved " << info.name << '\n';
    });
  }
};

}  // namespace verbsd::sim
