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
// Says how many warnings were left out, if any were and their second is over.
void FlushLog();
void WriteLogLine(Severity severity, const std::string& line);

// One line on standard error, from any thread, with its priority if that is the journal. Clients
// and peers can cause warnings at will, so those are limited in rate, and a later line says how
// many were left out.
void Log(Severity severity, const auto&... parts) {
  if (ShouldLog(severity)) WriteLogLine(severity, absl::StrCat(parts...));
}

}  // namespace verbsd
