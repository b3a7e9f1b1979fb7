#include "verbs_shim/verbs/device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>

#include <mutex>

namespace verbsd::shim {
namespace {

constexpr uint32_t kLog2SlotSize = 8;  // A ring's first field, which the provider checks.

// Returns the descriptor that libibverbs gets for the device, or -1 and errno. An ioctl on it fails
// with ENOTTY, which makes libibverbs use `write`. The provider maps its one blank page for a
// ring if a memory hook bypasses BlankRing. A write that bypasses the shim fails.
int CreatePlaceholderFd() {
  // Growing a file beyond this limit would kill the program with SIGXFSZ.
  if (rlimit limit{};
      getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < abi::ProviderRing{}.size) {
    WarnOnce("opening a device needs a limit on file size (ulimit -f) of at least 4 KiB");
    return FailWith(EFBIG);
  }
  const int fd = memfd_create("verbsd-uverbs", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  if (fd < 0) return -1;
  if (pwrite(fd, &kLog2SlotSize, sizeof kLog2SlotSize, 0) < 0 ||
      ftruncate(fd, abi::ProviderRing{}.size) != 0 || lseek(fd, 0, SEEK_END) < 0 ||
      fcntl(fd, F_ADD_SEALS, F_SEAL_GROW | F_SEAL_SHRINK) != 0) {
    close(fd);
    return FailWith(ENOMEM);
  }
  return fd;
}

}  // namespace

// Each mapping that the provider made would be one of the 65,530 that a process may have. This
// address is not at the start of a page, so the provider's munmap fails, however that is hooked.
void* Device::BlankRing(int fd, size_t size, int flags) {
  if (size != abi::ProviderRing{}.size || flags != MAP_SHARED) return nullptr;
  if (const FileRef file(fd); !file || file->kind() != Kind::kDevice) return nullptr;
  struct Blank {
    alignas(2 * abi::kCacheLine) std::array<uint8_t, abi::kCacheLine> skipped;
    std::array<uint32_t, abi::ProviderRing{}.size / sizeof(uint32_t)> ring;
  };
  static constinit Blank blank{.ring = {kLog2SlotSize}};
  return blank.ring.data();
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
  auto* area = static_cast<abi::ContextArea*>(arena_view_.Map(0, sizeof(abi::ContextArea)));
  if (area == nullptr) return errno;
  doorbell_.Attach(area->doorbells);
  placer_.Attach(area->payloads);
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
  parent_domains_.DeleteAll();
  mrs_.DeleteAll();
  qps_.DeleteAll();
  cqs_.DeleteAll();
  srqs_.DeleteAll();
  ahs_.DeleteAll();
  xrcds_.DeleteAll();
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
