#include "verbs_shim/memory/pid_access.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>

#include <cstdio>

namespace verbsd::shim {
namespace {

// Linux puts nothing of its own choosing between here and twice this, so neither a program that
// replaces this one nor a later owner of its pid will have the page. Returns 0 on failure.
constexpr uint64_t kGuardZone = uint64_t{1} << 45;

uint64_t MapGuardPage() {
  const auto page = static_cast<uint64_t>(getpagesize());
  uint64_t random = 0;
  if (getrandom(&random, sizeof random, GRND_NONBLOCK) != sizeof random) return 0;
  const uint64_t wanted = kGuardZone + random % kGuardZone / page * page;
  const long mapped = RawSyscall(SYS_mmap, wanted, page, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == static_cast<long>(wanted) &&
      RawSyscall(SYS_madvise, wanted, page, MADV_DONTFORK) == 0) {
    return wanted;
  }
  if (mapped != -1) RawSyscall(SYS_munmap, mapped, page);
  return 0;
}

// All devices share one page, which lasts as long as the process.
uint64_t GuardPage() {
  static constinit std::atomic<uint64_t> guard = 0;
  static constinit std::atomic<pid_t> owner = 0;
  if (owner != getpid()) {
    guard = MapGuardPage();
    owner = getpid();
  }
  return guard;
}

}  // namespace

void OfferAccessByPid(Connection& connection) {
  const ucred daemon = connection.daemon();
  if (daemon.uid != geteuid()) return;
  std::array<char, 32> path{};
  (void)std::snprintf(path.data(), path.size(), "/proc/%d/mem", daemon.pid);
  const auto proof = static_cast<int>(
      RawSyscall(SYS_openat, AT_FDCWD, reinterpret_cast<long>(path.data()), O_RDONLY | O_CLOEXEC));
  if (proof < 0) return;
  if (const uint64_t guard = GuardPage()) {
    ReplyMessage reply;
    connection.Call({.call = abi::Call::kUsePid, .argument = guard}, {}, reply, proof);
  }
  close(proof);
}

}  // namespace verbsd::shim
