#include "verbs_shim/core/process.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <cstdarg>
#include <mutex>

#include "verbs_shim/abi/scan.h"
#include "verbs_shim/abi/testing.h"
#include "verbs_shim/core/files.h"

namespace verbsd::shim {

constinit unsigned fork_generation = 0;

namespace {

constinit PrivateFd memory;
constinit Mutex mutex;
constinit std::atomic<const char*> runtime_dir = nullptr;

}  // namespace

void ResetProcessInChild() {
  ++fork_generation;
  mutex = {};
}

// A process that has changed its uid is not dumpable, and its files in /proc belong to root. While
// it is dumpable, another process of its new user could attach to it, so that takes consent.
void OpenMemoryDescriptor() {
  const auto open_memory = [] {
    return static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/proc/self/mem", O_RDWR | O_CLOEXEC));
  };
  int fd = open_memory();
  if (fd < 0 && errno == EACCES && prctl(PR_GET_DUMPABLE) != 1) {
    const char* allowed = abi::Setting("VERBSD_ALLOW_DUMPABLE");
    if (allowed == nullptr || std::strcmp(allowed, "1") != 0) return;
    prctl(PR_SET_DUMPABLE, 1);
    fd = open_memory();
    prctl(PR_SET_DUMPABLE, 0);
  }
  memory.Adopt(fd);
}

int MemoryDescriptor() {
  const std::lock_guard lock(mutex);
  if (memory.GetChecked() < 0) OpenMemoryDescriptor();
  return memory.get();
}

int ReadOwnMemory(uint64_t address, void* out, size_t size) {
  const int saved_errno = errno;
  const long count = syscall(SYS_pread64, memory.get(), out, size, address);
  const int error = count == static_cast<long>(size) ? 0 : count < 0 ? errno : EBADF;
  errno = saved_errno;
  return error;
}

bool HasOtherThreads() {
  struct stat threads {};
  return stat("/proc/self/task", &threads) != 0 || threads.st_nlink != 3;
}

// The result is cached only once the directory has a daemon's sysfs tree in it.
abi::DirName RuntimeDir() {
  const Uninterrupted uninterrupted;
  if (const char* known = runtime_dir) return abi::MakeDirName(known);
  abi::DirName found = abi::FindRuntimeDir();
  if (eaccess(abi::Within(found, "sys").data(), X_OK) == 0) {
    const std::lock_guard lock(mutex);
    if (runtime_dir == nullptr) runtime_dir = strdup(found.data());
  }
  return found;
}

std::span<const uint8_t> VisibleDevices() {
  const char* list = abi::Setting("VERBSD_DEVICES");
  return {reinterpret_cast<const uint8_t*>(list), list != nullptr ? std::strlen(list) : 0};
}

uint64_t RunNumber() {
  uint64_t number = 0;
  const char* text = abi::Setting(abi::kRunVariable);
  return text != nullptr && abi::Scan(text, "%lx", &number) == 1 ? number : 0;
}

// The lock belongs to the open file, which the mapping keeps open. So the process may close all of
// its descriptors, as a daemon does.
void HoldLease() {
  const char* dir = abi::Setting("VERBSD_RUNTIME_DIR");
  if (dir == nullptr) return;
  const int fd = open(abi::Within(abi::MakeDirName(dir), abi::kLeaseName).data(),
                      O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (fd < 0) return;
  struct flock lock {
    .l_type = F_RDLCK
  };
  if (fcntl(fd, F_OFD_SETLK, &lock) == 0) RawSyscall(SYS_mmap, 0, 1, PROT_NONE, MAP_PRIVATE, fd, 0);
  close(fd);
}

void WarnOnce(const char* format, ...) {
  static constinit std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  const Uninterrupted uninterrupted;
  const int saved_errno = errno;
  std::array<char, 1024> line{};
  va_list arguments;
  va_start(arguments, format);
  (void)std::vsnprintf(line.data(), line.size(), format, arguments);
  va_end(arguments);
  dprintf(STDERR_FILENO, "verbsd: %s\n", line.data());
  errno = saved_errno;
}

}  // namespace verbsd::shim
