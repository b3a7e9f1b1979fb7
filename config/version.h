#pragma once

#include <string>

namespace verbsd::config {

// The abbreviated hash of the source. It ends in -dirty if files had changed since.
extern const char* const kCommit;

// Returns what `--version` prints.
inline std::string VersionLine(const std::string& program) {
  return program + " " VERBSD_VERSION " (commit " + kCommit + ")";
}

}  // namespace verbsd::config
