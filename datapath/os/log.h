#pragma once

#include <syslog.h>

#include <cstdint>
#include <string>

#include <absl/strings/str_cat.h>

namespace verbsd {

enum class Severity : uint8_t {
  kError = LOG_ERR,
  kWarning = LOG_WARNING,
  kInfo = LOG_INFO,
  kDebug = LOG_DEBUG,
};

// Drops the lines that are less severe than this syslog priority.
void SetLogThreshold(int priority);
// If verbsctl has made the log file in this directory standard error, bounds its size from now on.
// The caller holds the directory's lock.
void StartLogRotation(const std::string& runtime_dir);
bool ShouldLog(Severity severity);
// Reports the lines that were suppressed or lost, without waiting for another line to be logged.
void FlushLog();
void WriteLogLine(Severity severity, const std::string& line);
// Counts the lines that standard error did not take, as when it is a full pipe.
uint64_t LostLogLines();

// Writes one line to standard error, from any thread, and never waits for its reader. Clients and
// peers can cause warnings at will, so those are rate-limited. A later line says how many lines
// were suppressed or lost.
void Log(Severity severity, const auto&... parts) {
  if (ShouldLog(severity)) WriteLogLine(severity, absl::StrCat(parts...));
}

}  // namespace verbsd
