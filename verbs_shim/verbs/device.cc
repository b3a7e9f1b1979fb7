#include "verbs_shim/verbs/device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/sysmacros.h>

#include <mutex>

namespace verbsd::shim {
namespace {

// Returns the descriptor that libibverbs gets for the device, or -1 and errno. An ioctl on it fails
// with ENOTTY, which makes libibverbs use `write`. The provider maps its one blank page for every
// ring. A write that bypasses the shim fails.
int CreatePlaceholderFd() {
  // Growing a file beyond this limit would kill the program with SIGXFSZ.
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < abi::ProviderRing{}.size) {
    WarnOnce("opening a device needs a limit on file size (ulimit -f) of at least 4 KiB");
    return FailWith(EFBIG);
  }
  const int fd = memfd_create("verbsd-uverbs", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0) return -1;
  const uint32_t log2_slot_size = 8;  // A ring's first field, which the provider checks.
  if (pwrite(fd, &log2_slot_size, sizeof log2_slot_size, 0) < 0 ||
      ftruncate(fd, abi::ProviderRing{}.size) != 0 || lseek(fd, 0, SEEK_END) < 0 ||
      fcntl(fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK) != 0) {
    close(fd);
    return FailWith(ENOMEM);
  }
  return fd;
}

}  // namespace

int SharedMemory::Map(int arena, uint64_t offset, size_t size) {
  const long start =
      RawSyscall(SYS_mmap, 0, size, PROT_READ | PROT_WRITE, MAP_SHARED, arena, offset);
  if (start == -1) return errno;
  RawSyscall(SYS_madvise, start, size, MADV_DONTFORK);
  Unmap();
  data_ = reinterpret_cast<void*>(start);
  size_ = size;
  return 0;
}

void SharedMemory::Unmap() {
  if (data_ != nullptr && fork_generation_ == fork_generation) {
    RawSyscall(SYS_munmap, reinterpret_cast<long>(data_), size_);
  }
}

Device::Device(unsigned number)
    : File(Kind::kDevice, makedev(abi::kUverbsMajor, abi::kUverbsFirstMinor + number)) {}

int Device::Open(unsigned number) {
  auto* device = new Device(number);
  if (device == nullptr) return FailWith(ENOMEM);
  int error = device->Connect(number);
  // If `open` fails, libibverbs waits 5 s for a node in /dev/char, and then reports ENOENT. It
  // passes the errno of the first command on at once.
  if (error == EMFILE || error == ENFILE || error == ENOMEM) {
    device->open_error_ = std::exchange(error, 0);
    device->connection_.Close();
  }
  if (error == 0) {
    if (const int fd = CreatePlaceholderFd(); fd >= 0) return InstallFile(fd, device);
    error = errno;
  }
  delete device;
  return FailWith(error);
}

int Device::Connect(unsigned number) {
  if (const int error = connection_.Open()) return error;
  const int memory = MemoryDescriptor();
  if (memory < 0) {
    WarnOnce(
        "cannot open /proc/self/mem (%m): mount /proc, and keep the descriptor that the "
        "shim opens at start if the program changes its uid");
    return errno;
  }
  ReplyMessage reply;
  if (const int error = connection_.Call({.call = abi::Call::kOpenDevice, .argument = number}, {},
                                         reply, memory)) {
    return error;
  }
  arena_.Adopt(reply.descriptors.fds[0]);
  doorbell_.Adopt(reply.descriptors.fds[1]);
  if (const int error = area_.Map(arena_.get(), 0, sizeof(abi::ContextArea))) return error;
  auto& area = *static_cast<abi::ContextArea*>(area_.data());
  doorbell_.Attach(area.doorbells);
  placer_.Attach(area.payloads);
  return 0;
}

void Device::SendPostedWrs() {
  const Uninterrupted uninterrupted;
  if (connection_.lost()) return;
  const std::lock_guard lock(mutex_);
  bool posted = false;
  qps_.ForEach([&](size_t, const Qp* qp) { posted |= !qp->sends.is_empty(); });
  ReplyMessage reply;
  if (posted) connection_.Call({.call = abi::Call::kCatchUp}, {}, reply);
}

void Device::ForEach(auto visit) {
  files.ForEach([&](size_t fd, const File*) {
    const FileRef file(static_cast<int>(fd));
    if (file && file->kind() == Kind::kDevice) visit(static_cast<Device&>(*file));
  });
}

void Device::OnExit() {
  ForEach([](Device& device) { device.SendPostedWrs(); });
}

Device::~Device() {
  const Uninterrupted uninterrupted;
  SendPostedWrs();
  connection_.Close();
  mrs_.DeleteAll();
  qps_.DeleteAll();
  cqs_.DeleteAll();
  srqs_.DeleteAll();
  ahs_.DeleteAll();
  arena_.Close();
  doorbell_.Close();
}

bool Device::TakeFatalEvent(int fd) {
  ino_t inode = 0;
  bool found = false;
  ForEach([&](Device& device) {
    if (inode == 0) inode = InodeOf(fd);
    ino_t expected = inode;
    found |= device.async_events_inode_.compare_exchange_strong(expected, 0);
  });
  return found && inode != 0;
}

}  // namespace verbsd::shim
