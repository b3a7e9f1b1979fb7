#include "verbs_shim/core/process.h"

#include <fcntl.h>
#include <sys/syscall.h>

#include <cstdarg>
#include <mutex>

#include "verbs_shim/core/files.h"

namespace verbsd::shim {

constinit unsigned generation = 0;

namespace {

constinit PrivateFd memory;
constinit Mutex mutex;
constinit abi::DirName runtime_dir{};

}  // namespace

void ResetProcessInChild() {
  ++generation;
  mutex = {};
}

void OpenMemoryDescriptor() {
  memory.Adopt(
      static_cast<int>(syscall(SYS_openat, AT_FDCWD, "/proc/self/mem", O_RDWR | O_CLOEXEC)));
}

int MemoryDescriptor() {
  const std::lock_guard lock(mutex);
  if (memory.checked() < 0) OpenMemoryDescriptor();
  return memory.get();
}

int ReadOwnMemory(uint64_t address, void* out, size_t size) {
  const int saved_errno = errno;
  const long count = syscall(SYS_pread64, memory.get(), out, size, address);
  const int error = count == static_cast<long>(size) ? 0 : count < 0 ? errno : EBADF;
  errno = saved_errno;
  return error;
}

// The choice stands once it has found a daemon's files, and until then is made afresh.
abi::DirName RuntimeDir() {
  const Uninterrupted uninterrupted;
  {
    const std::lock_guard lock(mutex);
    if (runtime_dir[0] != '\0') return runtime_dir;
  }
  const abi::DirName found = abi::FindRuntimeDir();
  const std::lock_guard lock(mutex);
  if (eaccess(abi::MakeDirName(found.data(), "/sys").data(), X_OK) == 0) runtime_dir = found;
  return found;
}

bool IsEntryVisible(int dir, const char* name) {
  const char* list = abi::Setting("VERBSD_DEVICES");
  if (list == nullptr) return true;
  const Uninterrupted uninterrupted;
  // A uverbs entry names its device in a file. A device's entry is its name.
  const int file = openat(dir, abi::MakeDirName(name, "/ibdev").data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) return abi::IsVisible(list, name);
  std::array<char, 128> line{};
  const ssize_t size = read(file, line.data(), line.size());
  close(file);
  return size > 0 && abi::IsVisible(list, {line.data(), static_cast<size_t>(size - 1)});
}

void ComplainOnce(const char* format, ...) {
  static constinit std::atomic<bool> complained = false;
  if (complained.exchange(true)) return;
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
