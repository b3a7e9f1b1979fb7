#pragma once

#include <cstdint>
#include <thread>

#include "datapath/os/event_loop.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

// Keeps systemd's watchdog quiet for as long as every worker and the control thread still go round
// their loops. It has a thread of its own so that it can say which has stopped: a stuck worker soon
// blocks the control thread too. Without WatchdogSec= it does nothing.
class Watchdog {
 public:
  Watchdog(EventLoop& loop, datapath::Workers& workers);

 private:
  void Run(const std::stop_token& stop, Duration period);
  // The workers', and then the control thread's.
  std::vector<uint64_t> Turns() const;

  datapath::Workers& workers_;
  std::atomic<uint64_t> answers_ = 0;  // The control thread adds one each time that it is woken.
  UniqueFd bell_ = MakeEventFd();
  EventLoop::Watch rung_;
  std::jthread thread_;
};

}  // namespace verbsd::daemon
