#include "datapath/os/event_loop.h"

#include <absl/time/time.h>

#include "datapath/os/log.h"

namespace verbsd {

EventLoop::Watch::Watch(EventLoop& loop, int fd, uint32_t events, std::function<void()> handler)
    : loop_(loop), fd_(fd), handler_(std::move(handler)) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  CheckCall(epoll_ctl(loop.epoll_.get(), EPOLL_CTL_ADD, fd, &event), "watching a descriptor");
  loop.watches_[fd] = this;
}

// Closing the descriptor would not remove it from epoll while a client has a copy.
EventLoop::Watch::~Watch() {
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.watches_.erase(fd_);
}

void EventLoop::Watch::SetEvents(uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = fd_}};
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_MOD, fd_, &event);
}

// An exception must not reach the wheel, which would lose the other timers of this tick.
void EventLoop::Timeout::OnExpiry(Time /*now*/) {
  try {
    const std::function<void()> handler = handler_;
    handler();
  } catch (const std::exception& failure) {
    Log(Severity::kError, failure.what());
  }
}

void EventLoop::Poll(Time until, std::span<epoll_event> room, std::unique_lock<std::mutex>* lock) {
  const bool blocks = until > now_;
  if (blocks) WakeBy(until);
  if (lock != nullptr) lock->unlock();
  const int count =
      epoll_wait(epoll_.get(), room.data(), static_cast<int>(room.size()), blocks ? -1 : 0);
  if (lock != nullptr) lock->lock();
  UpdateClock();

  for (const epoll_event& event : room.first(std::max(count, 0))) {
    const auto found = watches_.find(int{event.data.fd});
    if (found == watches_.end()) continue;
    found->second->ready_events_ = event.events;
    const std::function<void()> handler = found->second->handler_;
    handler();
  }
}

// It takes one event at a time, since a handler may close a descriptor and reuse its number.
void EventLoop::RunOnce() {
  epoll_event event{};
  try {
    Poll(timers_.NextExpiry(), {&event, 1});
  } catch (const std::exception& failure) {
    Log(Severity::kError, failure.what());
  }
  timers_.Advance(now_);
}

// A timeout in epoll_wait would set and cancel a hardware timer for every sleep, which in a virtual
// machine costs as much as the wake-up. So the timerfd is left set, and may expire early.
void EventLoop::WakeBy(Time due) {
  if (due == kNever || (now_ < timer_fd_due_ && timer_fd_due_ <= due)) return;
  const itimerspec when{.it_value = absl::ToTimespec(absl::FromChrono(due.time_since_epoch()))};
  timerfd_settime(timer_fd_.get(), TFD_TIMER_ABSTIME, &when, nullptr);
  timer_fd_due_ = due;
}

}  // namespace verbsd
