#include "datapath/os/scheduling.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <cstdint>
#include <fstream>

#include <absl/time/time.h>

#include "datapath/os/posix.h"

namespace verbsd::datapath {
namespace {

// The kernel's struct sched_attr, which older C libraries lack.
struct SchedulingAttributes {
  uint32_t size = sizeof(SchedulingAttributes);
  uint32_t policy = SCHED_OTHER;
  uint64_t flags = 0;
  int32_t nice = 0;
  uint32_t priority = 0;
  uint64_t runtime_ns = 0;
  uint64_t deadline_ns = 0;
  uint64_t period_ns = 0;
};

// This is Linux's shortest time slice. It needs no privilege, and kernels before 6.12 ignore it.
constexpr uint64_t kShortSliceNs = 100'000;

bool TrySetAttributes(const SchedulingAttributes& attributes) {
  return syscall(SYS_sched_setattr, 0, &attributes, 0) == 0;
}

}  // namespace

std::vector<int> AllowedCpus() {
  cpu_set_t set;
  CheckCall(sched_getaffinity(0, sizeof set, &set), "reading the CPU affinity");
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &set)) cpus.push_back(cpu);
  }
  return cpus;
}

void PinToCpu(int cpu) {
  cpu_set_t set{};
  CPU_SET(cpu, &set);
  sched_setaffinity(0, sizeof set, &set);
}

void PreemptApplications(int wanted_nice) {
  if (TrySetAttributes({.nice = wanted_nice, .runtime_ns = kShortSliceNs})) return;
  TrySetAttributes({.nice = nice(0), .runtime_ns = kShortSliceNs});
}

void PreemptOtherSessions(int wanted_nice) {
  if (getsid(0) == getpid()) std::ofstream("/proc/self/autogroup") << wanted_nice;
}

void SharpenTimeouts() { prctl(PR_SET_TIMERSLACK, 1); }

bool WaitWhile(std::atomic<uint32_t>& word, uint32_t value, Duration timeout) {
  const timespec relative = absl::ToTimespec(absl::FromChrono(timeout));
  return syscall(SYS_futex, &word, FUTEX_WAIT, value, &relative) == 0;
}

}  // namespace verbsd::datapath
