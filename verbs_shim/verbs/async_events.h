#pragma once

#include <rdma/ib_user_verbs.h>

#include <atomic>
#include <optional>

#include "verbs_shim/core/files.h"

namespace verbsd::shim {

// A context's `async_fd`. The events come through a pipe, whose end of file means that the daemon
// or the device has gone, and reads as one IBV_EVENT_DEVICE_FATAL.
class AsyncEvents final : public File {
 public:
  // Takes ownership of `pipe`. Returns a descriptor, or -1 and errno.
  static int Open(int pipe);
  // Waits for an event, holding no reference. Returns an errno, or nothing for another kind of
  // file.
  static std::optional<int> Read(int fd, ib_uverbs_async_event_desc& event);

  // The program has closed the device, so the end of the pipe is no event.
  void ExpectEnd() { ended_ = true; }

  ~AsyncEvents() override { pipe_.Close(); }

  int Write(int /*fd*/, std::span<const uint8_t> /*written*/) override { return EINVAL; }

 private:
  AsyncEvents() : File(Kind::kAsyncEvents) {}

  PrivateFd pipe_;
  std::atomic<bool> ended_ = false;
};

}  // namespace verbsd::shim
