#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>

#include <absl/container/flat_hash_map.h>

#include "datapath/os/posix.h"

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

  // Calls a handler once, if it still lives at that time.
  class Alarm {
   public:
    Alarm(EventLoop& loop, Time due, std::function<void()> handler) : loop_(loop), due_(due) {
      loop_.alarms_[{due_, this}] = std::move(handler);
    }
    Alarm(const Alarm&) = delete;
    Alarm& operator=(const Alarm&) = delete;
    ~Alarm() { loop_.alarms_.erase({due_, this}); }

   private:
    EventLoop& loop_;
    Time due_;
  };

  EventLoop();

  // Runs one handler, or returns at the deadline. A handler may destroy any watch, its own too.
  void RunOne(Time deadline);
  // How often RunOne has been called. Any thread may ask.
  uint64_t turns() const { return turns_; }

 private:
  UniqueFd epoll_;
  std::atomic<uint64_t> turns_ = 0;
  absl::flat_hash_map<int, std::function<void()>> handlers_;
  std::map<std::pair<Time, const Alarm*>, std::function<void()>> alarms_;
};

}  // namespace verbsd::daemon
