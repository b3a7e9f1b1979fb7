#include "daemon/control/event_loop.h"

#include <sys/epoll.h>

#include <algorithm>
#include <climits>

namespace verbsd::daemon {

EventLoop::Watch::Watch(EventLoop& loop, int fd, uint32_t events, std::function<void()> handler)
    : loop_(loop), fd_(fd) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  CheckCall(epoll_ctl(loop.epoll_.get(), EPOLL_CTL_ADD, fd, &event), "watching a descriptor");
  loop.handlers_[fd] = std::move(handler);
}

EventLoop::Watch::~Watch() {
  epoll_ctl(loop_.epoll_.get(), EPOLL_CTL_DEL, fd_, nullptr);
  loop_.handlers_.erase(fd_);
}

EventLoop::EventLoop() : epoll_(CheckCall(epoll_create1(EPOLL_CLOEXEC), "creating an epoll")) {}

void EventLoop::RunOne(Time deadline) {
  ++turns_;
  if (!alarms_.empty()) {
    const Time due = alarms_.begin()->first.first;
    if (due <= Now()) return alarms_.extract(alarms_.begin()).mapped()();
    deadline = std::min(deadline, due);
  }
  int timeout_ms = -1;
  if (deadline != kNever) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Now());
    timeout_ms = static_cast<int>(std::clamp<int64_t>(left.count(), 0, INT_MAX));
  }
  epoll_event event{};
  if (epoll_wait(epoll_.get(), &event, 1, timeout_ms) != 1) return;
  const int fd = event.data.fd;
  const std::function<void()> handler = handlers_.at(fd);
  handler();
}

}  // namespace verbsd::daemon
