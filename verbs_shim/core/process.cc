#include "verbs_shim/core/process.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include <cstdarg>
#include <mutex>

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

void OpenMemoryDescriptor() {
  memory.Adopt(
      static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/proc/self/mem", O_RDWR | O_CLOEXEC)));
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
