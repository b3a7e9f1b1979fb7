#include "datapath/os/log.h"

#include <sys/stat.h>

#include <atomic>
#include <cstdio>
#include <mutex>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include "datapath/os/posix.h"

namespace verbsd {
namespace {

constexpr unsigned kWarningsPerSecond = 20;

std::atomic<int> threshold = LOG_INFO;

struct {
  std::mutex mutex;
  Time second{};
  unsigned written = 0;
  uint64_t left_out = 0;
} warnings;

// With the mutex held.
void StartSecondIfDue() {
  const Time now = Now();
  if (now - warnings.second < std::chrono::seconds(1)) return;
  warnings.second = now;
  warnings.written = 0;
  if (const uint64_t count = std::exchange(warnings.left_out, 0)) {
    WriteLogLine(Severity::kWarning, absl::StrCat(count, " more warnings were left out"));
  }
}

bool WritesToJournal() {
  const char* stream = std::getenv("JOURNAL_STREAM");
  struct stat status {};
  return stream != nullptr && fstat(STDERR_FILENO, &status) == 0 &&
         stream == absl::StrCat(status.st_dev, ":", status.st_ino);
}

// The journal takes a line's priority from a prefix such as "<3>": see sd-daemon(3).
std::string LinePrefix(Severity severity) {
  static const bool to_journal = WritesToJournal();
  if (to_journal) return absl::StrCat("<", static_cast<int>(severity), ">");
  if (severity == Severity::kError) return "verbsd: error: ";
  if (severity == Severity::kWarning) return "verbsd: warning: ";
  return severity == Severity::kDebug ? "verbsd: debug: " : "verbsd: ";
}

// Nothing that a line quotes can start another, or steer a terminal.
std::string WithoutControls(const std::string& line) {
  std::string plain;
  for (const char c : line) {
    plain += absl::ascii_iscntrl(c) ? absl::StrFormat("\\x%02x", c) : std::string(1, c);
  }
  return plain;
}

}  // namespace

void SetLogThreshold(int priority) { threshold = priority; }

bool ShouldLog(Severity severity) {
  if (static_cast<int>(severity) > threshold) return false;
  if (severity != Severity::kWarning) return true;

  const std::lock_guard lock(warnings.mutex);
  StartSecondIfDue();
  if (warnings.written++ < kWarningsPerSecond) return true;
  ++warnings.left_out;
  return false;
}

void FlushLog() {
  const std::lock_guard lock(warnings.mutex);
  StartSecondIfDue();
}

void WriteLogLine(Severity severity, const std::string& line) {
  (void)std::fprintf(stderr, "%s%s\n", LinePrefix(severity).c_str(), WithoutControls(line).c_str());
}

}  // namespace verbsd
