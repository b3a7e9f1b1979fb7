// This library is preloaded into a daemon, and forces a race that can come by chance. DPDK's
// interrupt thread starts as soon as its gate opens (datapath/eal/memif.h), and is slow to unmap a
// memif's rings. The daemon aborts if another thread unmaps them meanwhile.

#include <semaphore.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>

#include "tests/harness/interpose.h"

int sem_post(sem_t* semaphore) noexcept {
  const int result = Next(sem_post, "sem_post")(semaphore);
  if (gettid() == getpid()) usleep(10'000);
  return result;
}

int munmap(void* start, size_t size) noexcept {
  static std::atomic<void*> unmapping = nullptr;
  if (start == unmapping) std::abort();
  if (gettid() != getpid()) {
    unmapping = start;
    usleep(200'000);
    unmapping = nullptr;
  }
  return Next(munmap, "munmap")(start, size);
}
