#include "datapath/os/log.h"

#include <sys/stat.h>
#include <systemd/sd-daemon.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <mutex>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include "datapath/os/posix.h"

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

// Nothing that a line quotes can start another, or steer a terminal.
std::string WithoutControls(const std::string& line) {
  std::string plain;
  for (const char c : line) {
    plain += absl::ascii_iscntrl(c) ? absl::StrFormat("\\x%02x", c) : std::string(1, c);
  }
  return plain;
}

}  // namespace

void SetLogThreshold(Severity least) { threshold = least; }

bool ShouldLog(Severity severity) {
  if (severity > threshold) return false;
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
  static constexpr std::array kLabels{
      "verbsd: error: ", "verbsd: warning: ", "verbsd: ", "verbsd: debug: "};
  static constexpr std::array kPriorities{SD_ERR, SD_WARNING, SD_INFO, SD_DEBUG};
  static const auto& prefixes = WritesToJournal() ? kPriorities : kLabels;
  (void)std::fprintf(stderr, "%s%s\n", prefixes[static_cast<size_t>(severity)],
                     WithoutControls(line).c_str());
}

}  // namespace verbsd
