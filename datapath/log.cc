#include "datapath/log.h"

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include "datapath/posix.h"

namespace verbsd {
namespace {

constexpr unsigned kWarningsPerSecond = 20;

std::atomic<Severity> threshold = Severity::kInfo;

struct {
  std::mutex mutex;
  Time second{};
  unsigned written = 0;
  uint64_t left_out = 0;
} warnings;

}  // namespace

void SetLogThreshold(Severity least) { threshold = least; }

bool ShouldLog(Severity severity) {
  if (severity > threshold) return false;
  if (severity != Severity::kWarning) return true;

  const std::lock_guard lock(warnings.mutex);
  if (const Time now = Now(); now - warnings.second >= std::chrono::seconds(1)) {
    warnings.second = now;
    warnings.written = 0;
    if (const uint64_t count = std::exchange(warnings.left_out, 0)) {
      WriteLogLine(severity, absl::StrCat(count, " more warnings were left out"));
    }
  }
  if (warnings.written++ < kWarningsPerSecond) return true;
  ++warnings.left_out;
  return false;
}

void WriteLogLine(Severity severity, const std::string& line) {
  static constexpr std::array kLabels{"error: ", "warning: ", "", "debug: "};
  (void)std::fprintf(stderr, "verbsd: %s%s\n", kLabels[static_cast<size_t>(severity)],
                     line.c_str());
}

}  // namespace verbsd
