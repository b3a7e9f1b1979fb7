#pragma once

#include <cstdint>
#include <functional>

#include <absl/container/flat_hash_map.h>

#include "datapath/posix.h"

namespace verbsd::daemon {

// The control thread's epoll.
class EventLoop {
 public:
  // Calls a handler for as long as it lives. It must not outlive its descriptor.
  class Watch {
   public:
    // With no events, only errors and hang-ups are reported.
    Watch(EventLoop& loop, int fd, uint32_t events, std::function<void()> handler);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    EventLoop& loop_;
    int fd_;
  };

  EventLoop();

  // Runs one handler, or returns at the deadline. A handler may destroy any watch, its own too.
  void RunOne(Time deadline);

 private:
  UniqueFd epoll_;
  absl::flat_hash_map<int, std::function<void()>> handlers_;
};

}  // namespace verbsd::daemon
