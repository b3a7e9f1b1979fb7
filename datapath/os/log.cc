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
  Time interval_start{};
  unsigned written = 0;
  uint64_t suppressed = 0;
} warnings;

// Starts the rate limit's next interval if it is due. The caller holds the mutex.
void StartIntervalIfDue() {
  const Time now = Now();
  if (now - warnings.interval_start < std::chrono::seconds(1)) return;
  warnings.interval_start = now;
  warnings.written = 0;
  if (const uint64_t count = std::exchange(warnings.suppressed, 0)) {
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

// Escaping keeps quoted text from forging a log line, or sending commands to a terminal.
std::string EscapeControlCharacters(const std::string& line) {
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
  StartIntervalIfDue();
  if (warnings.written++ < kWarningsPerSecond) return true;
  ++warnings.suppressed;
  return false;
}

void FlushLog() {
  const std::lock_guard lock(warnings.mutex);
  StartIntervalIfDue();
}

void WriteLogLine(Severity severity, const std::string& line) {
  (void)std::fprintf(stderr, "%s%s\n", LinePrefix(severity).c_str(),
                     EscapeControlCharacters(line).c_str());
}

}  // namespace verbsd
