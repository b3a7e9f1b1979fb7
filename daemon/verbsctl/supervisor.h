#pragma once

#include <sys/types.h>

#include <csignal>
#include <functional>
#include <vector>

#include "datapath/os/posix.h"

namespace verbsd::verbsctl {

// Executes a command line. If it cannot, it says why, and returns the status that a shell would.
int Execute(char** program);

// Stands between a child and the caller, who is to notice as little of it as can be: signals pass
// to the child, and the child does not outlive this process.
class Supervisor {
 public:
  // Signals wait from here on, so that none is lost before the child exists. A forked copy of
  // this object serves the process that has it.
  Supervisor();

  // Throws if a signal is waiting that asks the process to end.
  static void StopIfAsked();
  pid_t Spawn(char** program) const;
  // Returns the child's wait status. Meanwhile it calls `on_readable` for those descriptors, until
  // that returns false.
  int Await(pid_t child, const std::vector<int>& fds = {},
            const std::function<bool(int)>& on_readable = {}) const;
  // Returns the exit status that matches a wait status, unless it can die of the same signal.
  static int ExitLike(int status);

 private:
  sigset_t former_mask_{};
  sighandler_t former_child_handler_;
  UniqueFd signals_;
};

}  // namespace verbsd::verbsctl
