// This library is preloaded into a daemon, and forces delays that can come by chance on a busy
// machine. Each examination of a client's descriptor, and each write of an asynchronous event,
// takes long enough to count as stalled.

#include <rdma/ib_user_verbs.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "tests/harness/interpose.h"

namespace {

// The control thread makes none of the calls that may stall.
void Delay() {
  if (gettid() != getpid()) usleep(10'000);
}

}  // namespace

int fstatfs64(int fd, struct statfs64* filesystem) noexcept {
  Delay();
  return Next(fstatfs64, "fstatfs64")(fd, filesystem);
}

ssize_t write(int fd, const void* data, size_t size) {
  if (size == sizeof(ib_uverbs_async_event_desc)) Delay();
  return Next(write, "write")(fd, data, size);
}
