#pragma once

#include <cstdint>
#include <thread>

#include "datapath/os/event_loop.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

// Pings systemd's watchdog for as long as the loops of every worker and of the control thread make
// progress. It has its own thread so that it can log which one has stopped, since a stuck worker
// soon blocks the control thread too. Without WatchdogSec= it does nothing.
class Watchdog {
 public:
  Watchdog(EventLoop& loop, datapath::Workers& workers);

 private:
  void Run(const std::stop_token& stop, Duration period);
  // Returns a progress count for each worker, followed by that of the control thread.
  std::vector<uint64_t> LoopCounts() const;

  datapath::Workers& workers_;
  std::atomic<uint64_t> wakeups_ = 0;  // The control thread's progress count.
  UniqueFd wake_fd_ = MakeEventFd();
  EventLoop::Watch wake_watch_;
  std::jthread thread_;
};

}  // namespace verbsd::daemon
