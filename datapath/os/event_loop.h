#pragma once

#include <sys/epoll.h>
#include <sys/timerfd.h>

#include <functional>
#include <mutex>
#include <span>

#include <absl/container/flat_hash_map.h>

#include "datapath/os/posix.h"
#include "datapath/os/timer_wheel.h"

namespace verbsd {

// One thread's epoll set, timers and clock. Each worker has one, and so has the control thread.
class EventLoop {
 public:
  // Calls a handler whenever a descriptor is ready. It must not outlive the descriptor, and a
  // handler may destroy any watch, including its own.
  class Watch {
   public:
    // With no `events`, only errors and hang-ups are reported.
    Watch(EventLoop& loop, int fd, uint32_t events, std::function<void()> handler);
    Watch(Watch&&) = delete;
    ~Watch();

    void SetEvents(uint32_t events);
    // The epoll events that the handler is being called for.
    uint32_t ready_events() const { return ready_events_; }

   private:
    friend class EventLoop;

    EventLoop& loop_;
    int fd_;
    uint32_t ready_events_ = 0;
    std::function<void()> handler_;
  };

  // A timer that calls a function, which may destroy the timer. An exception is logged.
  class Timeout : public Timer {
   public:
    Timeout(EventLoop& loop, Time due, std::function<void()> handler)
        : timers_(loop.timers_), handler_(std::move(handler)) {
      ArmBy(due);
    }
    void ArmBy(Time due) { timers_.ArmBy(*this, due); }

   private:
    void OnExpiry(Time now) override;

    TimerWheel& timers_;
    std::function<void()> handler_;
  };

  // The time of the last UpdateClock or Poll, so that handling a packet reads no clock.
  Time now() const { return now_; }
  void UpdateClock() { now_ = Now(); }
  TimerWheel& timers() { return timers_; }

  // Waits for descriptors until `until` at the latest, and calls the handlers of as many as fit in
  // `room`. If `lock` is given, it is released during the wait.
  void Poll(Time until, std::span<epoll_event> room, std::unique_lock<std::mutex>* lock = nullptr);
  // Handles the next descriptor or timer. A handler's exception, as for a full disk, is logged.
  void RunOnce();

 private:
  void WakeBy(Time due);

  UniqueFd epoll_{CheckCall(epoll_create1(EPOLL_CLOEXEC), "creating an epoll")};
  absl::flat_hash_map<int, Watch*> watches_;
  Time now_ = Now();
  TimerWheel timers_;
  UniqueFd timer_fd_{CheckCall(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), "creating a timer")};
  Time timer_fd_due_{};
  Watch timer_watch_{*this, timer_fd_.get(), EPOLLIN | EPOLLET, [this] { timer_fd_due_ = {}; }};
};

}  // namespace verbsd
