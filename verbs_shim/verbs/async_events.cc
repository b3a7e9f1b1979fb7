#include "verbs_shim/verbs/async_events.h"

#include <infiniband/verbs.h>

#include "verbs_shim/core/readiness.h"

namespace verbsd::shim {

int AsyncEvents::Open(int pipe) {
  auto* events = new AsyncEvents;
  if (events == nullptr) {
    close(pipe);
    return FailWith(ENOMEM);
  }
  events->pipe_.Adopt(pipe);
  return InstallEventFile(events->pipe_.get(), events);
}

std::optional<int> AsyncEvents::Read(int fd, ib_uverbs_async_event_desc& event) {
  int pipe = -1;
  uint64_t serial = 0;
  {
    const Uninterrupted uninterrupted;
    const FileRef file(fd);
    if (!file || file->kind() != Kind::kAsyncEvents) return std::nullopt;
    pipe = static_cast<AsyncEvents&>(*file).pipe_.GetChecked();
    if (pipe < 0) return EIO;
    serial = file->serial();
    fcntl(pipe, F_SETFL, IsNonBlocking(fd) ? O_NONBLOCK : 0);
  }
  if (const ssize_t size = VERBSD_NEXT(read)(pipe, &event, sizeof event))
    return size > 0 ? 0 : errno;

  const Uninterrupted uninterrupted;
  const FileRef file(fd);
  if (!file || file->serial() != serial) return EIO;
  if (static_cast<AsyncEvents&>(*file).ended_.exchange(true)) return EIO;
  RemoveEventSource(fd, pipe);
  event = {.event_type = IBV_EVENT_DEVICE_FATAL};
  return 0;
}

}  // namespace verbsd::shim
