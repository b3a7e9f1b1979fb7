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
bool ShouldLog(Severity severity);
// Logs how many warnings the rate limit has suppressed, once its one-second interval is over.
void FlushLog();
void WriteLogLine(Severity severity, const std::string& line);

// Writes one line to standard error, from any thread. Clients and peers can cause warnings at will,
// so those are rate-limited, and a later line says how many were suppressed.
void Log(Severity severity, const auto&... parts) {
  if (ShouldLog(severity)) WriteLogLine(severity, absl::StrCat(parts...));
}

}  // namespace verbsd
