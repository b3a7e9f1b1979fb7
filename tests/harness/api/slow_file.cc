#include "tests/harness/api/slow_file.h"

#include <fcntl.h>
#include <linux/fuse.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstring>
#include <string>
#include <system_error>
#include <vector>

namespace verbsd::api {
namespace {

int CheckFuse(int result) {
  if (result < 0) throw std::system_error(errno, std::generic_category(), "making a FUSE file");
  return result;
}

// The file system's root is the file.
int MountNowhere(int device) {
  const int setup = CheckFuse(fsopen("fuse", FSOPEN_CLOEXEC));
  const auto set = [&](const char* key, const std::string& value) {
    CheckFuse(fsconfig(setup, FSCONFIG_SET_STRING, key, value.c_str(), 0));
  };
  set("fd", std::to_string(device));
  set("rootmode", "100000");
  set("user_id", "0");
  set("group_id", "0");
  CheckFuse(fsconfig(setup, FSCONFIG_CMD_CREATE, nullptr, nullptr, 0));
  const int mount = CheckFuse(fsmount(setup, FSMOUNT_CLOEXEC, 0));
  close(setup);
  return mount;
}

}  // namespace

SlowFile::SlowFile()
    : control_(new(mmap(nullptr, sizeof(Control), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Control{}) {
  const int device = CheckFuse(open("/dev/fuse", O_RDWR | O_CLOEXEC));
  const int mount = MountNowhere(device);
  server_ = CheckFuse(fork());
  if (server_ == 0) Serve(device);
  close(device);
  fd_ = CheckFuse(open(("/proc/self/fd/" + std::to_string(mount)).c_str(), O_RDWR | O_CLOEXEC));
  close(mount);
  lseek(fd_, 0, SEEK_END);  // This makes the kernel ask for the size.
  bytes_ = {static_cast<uint8_t*>(mmap(nullptr, kSize, PROT_READ | PROT_WRITE, MAP_SHARED, fd_, 0)),
            kSize};
}

SlowFile::~SlowFile() {
  kill(server_, SIGKILL);
  waitpid(server_, nullptr, 0);
  close(fd_);
}

void SlowFile::Hang() {
  msync(bytes_.data(), kSize, MS_SYNC);
  madvise(bytes_.data(), kSize, MADV_DONTNEED);
  posix_fadvise(fd_, 0, 0, POSIX_FADV_DONTNEED);
  control_->hung = true;
}

void SlowFile::Answer(int delay_ms, int error) {
  control_->delay_ms = delay_ms;
  control_->error = error;
  control_->hung = false;
}

void SlowFile::Serve(int device) const {
  // A test that fails must not leave itself waiting in the kernel for ever.
  constexpr unsigned kLifetime = 30;
  alarm(kLifetime);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::vector<uint8_t> message(FUSE_MIN_READ_BUFFER * 4);
  std::vector<uint8_t> content(kSize);
  for (size_t i = 0; i < kSize; ++i) content[i] = ByteAt(i);

  while (read(device, message.data(), message.size()) > 0) {
    for (; control_->hung; usleep(1000)) control_->waiting = true;
    if (const int delay_ms = control_->delay_ms.exchange(0)) usleep(1000 * delay_ms);
    control_->waiting = false;

    fuse_in_header request{};
    fuse_read_in range{};  // A write starts with the same fields.
    std::memcpy(&request, message.data(), sizeof request);
    std::memcpy(&range, &message[sizeof request], sizeof range);
    const auto reply = [&](const void* body, size_t size, int error = 0) {
      fuse_out_header header{static_cast<uint32_t>(sizeof header + size), -error, request.unique};
      const std::array<iovec, 2> parts{{{&header, sizeof header}, {const_cast<void*>(body), size}}};
      std::ignore = writev(device, parts.data(), parts.size());
    };
    const auto reply_with = [&](const auto& body) { reply(&body, sizeof body); };
    switch (request.opcode) {
      case FUSE_INIT:
        reply_with(fuse_init_out{FUSE_KERNEL_VERSION, FUSE_KERNEL_MINOR_VERSION});
        break;
      case FUSE_GETATTR:
      case FUSE_SETATTR:
        reply_with(fuse_attr_out{.attr = {.size = kSize, .mode = S_IFREG | 0600, .nlink = 1}});
        break;
      case FUSE_OPEN:
        reply_with(fuse_open_out{});
        break;
      case FUSE_READ:
        reply(&content[range.offset], control_->error == 0 ? range.size : 0, control_->error);
        break;
      case FUSE_WRITE:
        reply_with(fuse_write_out{range.size});
        break;
      case FUSE_FLUSH:
        reply(nullptr, 0);
        break;
      default:
        reply(nullptr, 0, ENOSYS);
    }
  }
  _exit(0);
}

}  // namespace verbsd::api
