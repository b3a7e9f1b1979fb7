#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "datapath/os/posix.h"

namespace verbsd::verbsctl {

// Starts the verbsd that belongs to this verbsctl, free of what the environment holds for the
// user's program.
class DaemonLauncher {
 public:
  DaemonLauncher();

  static UniqueFd OpenLog(const std::filesystem::path& runtime_dir);
  // Keeps the last daemon's log under another name. The caller holds the directory's lock.
  static void RotateLog(const std::filesystem::path& runtime_dir);
  // The line is without its time.
  static std::string LastLogLine(const std::filesystem::path& runtime_dir);

  // Call this in a child. `input` becomes the daemon's standard input.
  [[noreturn]] void Execute(const std::filesystem::path& runtime_dir,
                            const std::vector<std::string>& flags, const UniqueFd& input,
                            const UniqueFd& log) const;

 private:
  std::filesystem::path program_;
  bool needs_library_path_;
};

}  // namespace verbsd::verbsctl
