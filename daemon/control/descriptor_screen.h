#pragma once

#include <memory>
#include <vector>

#include "datapath/os/posix.h"
#include "datapath/os/thread_pool.h"

namespace verbsd::daemon {

// Keeps from the control thread the descriptors that could block it. Even to ask what file system
// one is on, or to close it, may wait for a server that the client runs.
class DescriptorScreen {
 public:
  // Leaves those that are in /proc or of a memfd. The others are closed, and become empty.
  //
  // If that stalls, it returns the call, which has the descriptors until it ends. On a busy machine
  // this can happen to good descriptors too.
  [[nodiscard]] std::shared_ptr<datapath::BlockingCall> Screen(
      const std::shared_ptr<std::vector<UniqueFd>>& descriptors);

 private:
  datapath::ThreadPool threads_;
};

}  // namespace verbsd::daemon
