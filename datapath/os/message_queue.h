#pragma once

#include <functional>
#include <mutex>
#include <vector>

#include "datapath/os/event_loop.h"

namespace verbsd {

// Carries messages from any thread to a handler on an event loop. Workers use it for what only the
// control thread can do. The handler must not destroy the queue.
template <typename Message>
class MessageQueue {
 public:
  MessageQueue(EventLoop& loop, std::function<void(const Message&)> handler)
      : watch_(loop, ready_.get(), EPOLLIN | EPOLLET, [this, handler = std::move(handler)] {
          for (const Message& message : TakeAll()) handler(message);
        }) {}

  // Returns false, and drops the message, if `limit` messages are already waiting.
  bool Post(const Message& message, size_t limit = SIZE_MAX) {
    const std::lock_guard lock(mutex_);
    if (messages_.size() >= limit) return false;
    if (messages_.empty()) eventfd_write(ready_.get(), 1);
    messages_.push_back(message);
    return true;
  }

  // Returns the messages that the handler has not had, and now never will.
  std::vector<Message> TakeAll() {
    const std::lock_guard lock(mutex_);
    return std::exchange(messages_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Message> messages_;
  UniqueFd ready_ = MakeEventFd();
  EventLoop::Watch watch_;
};

}  // namespace verbsd
