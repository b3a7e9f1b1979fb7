#include "datapath/os/log.h"

#include <sys/stat.h>

#include <atomic>
#include <climits>
#include <mutex>

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>
#include <absl/time/clock.h>

#include "datapath/os/log_file.h"
#include "datapath/os/log_output.h"

namespace verbsd {
namespace {

constexpr unsigned kWarningsPerSecond = 20;
constexpr off_t kMaxLogFileSize = 4 << 20;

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

bool WritesToLogFile() { return std::getenv(kLogFileVariable) != nullptr; }

// The time is one word, in the format of RFC 3339.
std::string TimePrefix() {
  static const absl::TimeZone zone = absl::LocalTimeZone();
  return absl::FormatTime("%Y-%m-%dT%H:%M:%E3S%Ez ", absl::Now(), zone);
}

// The journal takes a line's priority from a prefix such as "<3>": see sd-daemon(3).
std::string LinePrefix(Severity severity) {
  static const bool to_journal = WritesToJournal();
  if (to_journal) return absl::StrCat("<", static_cast<int>(severity), ">");
  static const bool to_file = WritesToLogFile();
  const std::string start = (to_file ? TimePrefix() : "") + "verbsd: ";
  if (severity == Severity::kError) return start + "error: ";
  if (severity == Severity::kWarning) return start + "warning: ";
  return severity == Severity::kDebug ? start + "debug: " : start;
}

// Escaping keeps quoted text from forging a log line, or sending commands to a terminal.
std::string EscapeControlCharacters(const std::string& line) {
  std::string plain;
  for (const char c : line) {
    plain += absl::ascii_iscntrl(c) ? absl::StrFormat("\\x%02x", c) : std::string(1, c);
  }
  return plain;
}

// A pipe takes a line of up to PIPE_BUF bytes whole, so no other writer's text can split it.
std::string FormatLine(Severity severity, const std::string& text) {
  return (LinePrefix(severity) + EscapeControlCharacters(text)).substr(0, PIPE_BUF - 1) + '\n';
}

// Makes `path` the standard streams again, if their file has been renamed or removed.
void FollowLogFile(const std::string& path) {
  struct stat named {};
  struct stat held {};
  if (lstat(path.c_str(), &named) == 0 && fstat(STDERR_FILENO, &held) == 0 &&
      named.st_dev == held.st_dev && named.st_ino == held.st_ino) {
    return;
  }
  const UniqueFd file(OpenLogFile(path));
  if (!file) return;
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) dup2(file.get(), stream);
}

// Writes lines in order, and marks each gap with a line that says how many are missing.
class LineWriter {
 public:
  void Write(const std::string& line) {
    const std::lock_guard lock(mutex_);
    if (!file_.empty()) {
      RotateLogFile(file_, kMaxLogFileSize);
      FollowLogFile(file_);
    }
    if (ReportGap() && output_.Write(line)) return;
    if (gap_++ == 0) cause_ = errno;
    ++lost_;
  }

  void Flush() {
    const std::lock_guard lock(mutex_);
    if (output_.Flush()) ReportGap();
  }

  void StartRotation(const std::string& file) {
    const std::lock_guard lock(mutex_);
    file_ = file;
  }

  uint64_t lost() const { return lost_; }

 private:
  bool ReportGap() {
    if (gap_ == 0) return true;
    const std::string why =
        cause_ == EAGAIN ? "its reader had fallen behind" : std::generic_category().message(cause_);
    const std::string report = absl::StrCat(gap_, " lines of this log were lost: ", why);
    if (output_.Write(FormatLine(Severity::kError, report))) gap_ = 0;
    return gap_ == 0;
  }

  std::mutex mutex_;
  LogOutput output_{STDERR_FILENO};
  std::string file_;  // It is empty unless the log is rotated.
  uint64_t gap_ = 0;
  int cause_ = 0;  // The errno for the first line of the gap.
  std::atomic<uint64_t> lost_ = 0;
};

// It is never destroyed, since other threads may log while the process exits.
LineWriter& StandardError() {
  static LineWriter& writer = *new LineWriter;
  return writer;
}

}  // namespace

void SetLogThreshold(int priority) { threshold = priority; }

void StartLogRotation(const std::string& runtime_dir) {
  if (WritesToLogFile()) StandardError().StartRotation(runtime_dir + "/" + kLogFileName);
}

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
  StandardError().Flush();
  const std::lock_guard lock(warnings.mutex);
  StartIntervalIfDue();
}

void WriteLogLine(Severity severity, const std::string& line) {
  StandardError().Write(FormatLine(severity, line));
}

uint64_t LostLogLines() { return StandardError().lost(); }

}  // namespace verbsd
