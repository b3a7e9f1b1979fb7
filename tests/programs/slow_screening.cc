// This library is preloaded into a daemon, and forces a delay that can come by chance on a busy
// machine. Each examination of a client's descriptor takes long enough to count as stalled.

#include <sys/vfs.h>
#include <unistd.h>

#include "tests/harness/interpose.h"

int fstatfs64(int fd, struct statfs64* filesystem) noexcept {
  if (gettid() != getpid()) usleep(30'000);
  return Next(fstatfs64, "fstatfs64")(fd, filesystem);
}
