#include "verbs_shim/verbs/device.h"

#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/sysmacros.h>

#include <memory>
#include <mutex>

#include "verbs_shim/abi/memory_descriptor.h"
#include "verbs_shim/verbs/async_events.h"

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
    : File(Kind::kDevice, makedev(abi::kUverbsMajor, abi::kUverbsFirstMinor + number)),
      number_(number) {}

int Device::Open(unsigned number) {
  auto* device = new Device(number);
  if (device == nullptr) return FailWith(ENOMEM);
  int error = device->Connect();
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

int Device::Connect(std::span<const uint8_t> inherited_handles) {
  if (const int error = connection_.Open()) return error;
  const int memory = MemoryDescriptor();
  if (memory < 0) {
    const int error = errno;
    WarnOnce("cannot open /proc/self/mem (%m): %s",
             error == EACCES
                 ? "a process that changes its user and then forks or closes the shim's "
                   "descriptors needs VERBSD_ALLOW_DUMPABLE=1"
                 : "mount /proc");
    return error;
  }
  if (const int error = abi::TestWritingMemory(memory)) {
    errno = error;
    WarnOnce(
        "/proc/self/mem cannot be written (%m): the kernel or a sandbox forbids it, so the daemon "
        "cannot place received data");
  }
  ReplyMessage reply;
  if (const int error = connection_.Call(
          {.call = abi::Call::kOpenDevice, .argument = number_, .run = RunNumber()},
          inherited_handles, reply, memory)) {
    return error;
  }
  arena_.Adopt(reply.descriptors.fds[0]);
  doorbell_.Adopt(reply.descriptors.fds[1]);
  auto* area = static_cast<abi::ContextArea*>(arena_view_.Map(0, sizeof(abi::ContextArea)));
  if (area == nullptr) return errno;
  doorbell_.Attach(area->doorbells);
  placer_.Attach(area->payloads);
  faulty_calls_ = &area->faulty_calls;
  if (reply.header.is_checked == 0) return 0;
  checker_.reset(new Checker(connection_));
  return checker_ ? 0 : ENOMEM;
}

[[gnu::noinline]] int Device::AskAbout(abi::FastCall call) {
  ReplyMessage reply;
  const int error = connection_.Call(
      {.call = abi::Call::kAskAboutCall, .argument = static_cast<uint64_t>(call)}, {}, reply);
  return connection_.lost() ? 0 : error;
}

// In Linux a forked child shares its parent's contexts, and librdmacm goes on using those. Here it
// gets a new one behind the same descriptors, since a context belongs to one address space.
int Device::Reopen(int fd) {
  std::unique_ptr<Device> own(new Device(number_));
  if (own == nullptr) return ENOMEM;
  if (const int error = own->Connect(BytesOf(handles_))) return error;
  if (own->connection_.daemon().pid != connection_.daemon().pid) return EIO;
  own->ops_installed_ = ops_installed_;
  own->handles_ = handles_;
  Device& installed = *own;
  return ReplaceFile(fd, *this, own.release()) ? installed.TakeOverAsyncEvents(*this) : 0;
}

int Device::TakeOverAsyncEvents(const Device& parents) {
  if (const FileRef old(parents.async_fd_); !old || old->serial() != parents.async_serial_)
    return 0;
  ib_uverbs_get_context_resp response{};
  const struct {
    ib_uverbs_cmd_hdr header;
    ib_uverbs_get_context body;
  } command{{IB_USER_VERBS_CMD_GET_CONTEXT, sizeof command / 4, sizeof response / 4},
            {reinterpret_cast<uint64_t>(&response)}};
  if (const int error = Execute(BytesOf(command))) return error;
  const int opened = std::exchange(async_fd_, parents.async_fd_);
  fcntl(opened, F_SETFL, fcntl(async_fd_, F_GETFL));
  dup3(opened, async_fd_, O_CLOEXEC);
  close(opened);
  return 0;
}

int Device::Write(int fd, std::span<const uint8_t> written) {
  if (!connection_.inherited() || open_error_ != 0) return Execute(written);
  if (const int error = Reopen(fd)) return error;
  const FileRef own(fd);
  return own ? own->Write(fd, written) : EBADF;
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
    if (file && file->kind() == Kind::kDevice)
      visit(static_cast<int>(fd), static_cast<Device&>(*file));
  });
}

void Device::OnExit() {
  ForEach([](int /*fd*/, Device& device) { device.SendPostedWrs(); });
}

void Device::ReopenForEvents(int async_fd) {
  if (fork_generation == 0) return;
  const Uninterrupted uninterrupted;
  ForEach([&](int fd, Device& device) {
    if (device.async_fd_ == async_fd && device.connection_.inherited()) device.Reopen(fd);
  });
}

Device::~Device() {
  const Uninterrupted uninterrupted;
  SendPostedWrs();
  if (const FileRef events(async_fd_); events && events->serial() == async_serial_) {
    static_cast<AsyncEvents&>(*events).ExpectEnd();
  }
  connection_.Close();
  parent_domains_.DeleteAll();
  mrs_.DeleteAll();
  checked_mrs_.DeleteAll();
  qps_.DeleteAll();
  cqs_.DeleteAll();
  srqs_.DeleteAll();
  ahs_.DeleteAll();
  xrcds_.DeleteAll();
  arena_.Close();
  doorbell_.Close();
}

}  // namespace verbsd::shim
