#include "verbs_shim/core/connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <ctime>
#include <mutex>

namespace verbsd::shim {
namespace {

// Signals are unblocked if the daemon takes longer than this to reply. It is more than the wait
// for a next hop, since a handler that calls exit would find the device locked.
constexpr timeval kSignalDelay{.tv_sec = 2};
constexpr timespec kRetryInterval{.tv_nsec = 2'000'000};

void CloseAll(abi::Descriptors& descriptors) {
  for (size_t i = 0; i < descriptors.count; ++i) close(descriptors.fds[i]);
  descriptors = {};
}

// Like abi::ReceiveMessage, but skips the replies to any stray data that was written to the socket.
ssize_t AwaitReply(int socket, uint64_t serial, ReplyMessage& reply) {
  for (;; CloseAll(reply.descriptors)) {
    const ssize_t size = abi::ReceiveMessage(socket, reply.header, reply.body, reply.descriptors);
    if (size < 0 && errno == EAGAIN) {
      Uninterrupted::UnblockSignals();
    } else if (size < 0 || reply.header.version != abi::kVersion || reply.header.serial == serial) {
      return size;
    }
  }
}

// The daemon gets full access to this process's memory, so it must run as root, as this user, or as
// the owner of a runtime directory that someone with power over this process set up: root, as with
// a service manager, or whoever mounted it into this container, where all outside uids look alike.
bool IsTrusted(uid_t daemon, const char* dir) {
  if (daemon == 0 || daemon == geteuid() || daemon == getuid()) return true;
  const auto only_owner_writes = [](unsigned mode) { return (mode & (S_IWGRP | S_IWOTH)) == 0; };
  struct statx status {};
  if (statx(AT_FDCWD, dir, AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, &status) != 0 ||
      !S_ISDIR(status.stx_mode) || status.stx_uid != daemon) {
    return false;
  }
  const bool is_mount_point = (status.stx_attributes & STATX_ATTR_MOUNT_ROOT) != 0;
  if (is_mount_point && only_owner_writes(status.stx_mode)) return true;
  struct stat parent {};
  return stat(abi::MakeDirName(dir, "/..").data(), &parent) == 0 && parent.st_uid == 0 &&
         only_owner_writes(parent.st_mode);
}

}  // namespace

int Connection::Open() {
  const Uninterrupted uninterrupted;
  const abi::DirName dir = RuntimeDir();
  const int fd = abi::Connect(dir.data());
  if (fd < 0) {
    const int error = errno;
    if (error == EMFILE || error == ENFILE) return error;
    WarnOnce(
        "no daemon answers in %s (%m): start `verbsd --netdev IF`, or use `verbsctl run -- "
        "PROGRAM`",
        dir.data());
    return ENODEV;
  }
  socket_.Adopt(fd);
  next_serial_ = abi::kFirstSerial;
  setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &kSignalDelay, sizeof kSignalDelay);

  socklen_t size = sizeof daemon_;
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &daemon_, &size) == 0 &&
      IsTrusted(daemon_.uid, dir.data())) {
    lost_ = false;
    return 0;
  }
  WarnOnce(
      "the daemon in %s runs as uid %u, which may not have this process's memory: set "
      "VERBSD_RUNTIME_DIR to a directory of your own",
      dir.data(), daemon_.uid);
  return EACCES;
}

void Connection::Close() {
  const Uninterrupted uninterrupted;
  const int saved_errno = errno;
  lost_ = true;
  if (const int socket = socket_.GetChecked(); socket >= 0 && shutdown(socket, SHUT_WR) == 0) {
    constexpr uint64_t kNoRequest = UINT64_MAX;
    ReplyMessage none;
    AwaitReply(socket, kNoRequest, none);
  }
  socket_.Close();
  errno = saved_errno;
}

int Connection::Call(abi::Request request, std::span<const uint8_t> body, ReplyMessage& reply,
                     int fd) {
  if (lost()) return EIO;
  if (body.size() > abi::kMaxBody) return EINVAL;
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex_);
  const int socket = socket_.GetChecked();
  ssize_t size = -1;
  for (int tries = 1;; ++tries) {
    request.serial = next_serial_++;
    const bool sent = abi::SendMessage(socket, request, body, std::span(&fd, fd >= 0 ? 1 : 0));
    // A daemon that has hung up may have left its reason.
    size = sent || errno == EPIPE ? AwaitReply(socket, request.serial, reply) : -1;
    if (size < 0 || reply.header.error != abi::kAskAgain) break;
    if (tries == kSignalDelay.tv_sec * 1'000'000'000 / kRetryInterval.tv_nsec) {
      Uninterrupted::UnblockSignals();
    }
    nanosleep(&kRetryInterval, nullptr);
  }
  if (reply.header.version != abi::kVersion) {
    WarnOnce(
        "the daemon has ABI version %u and the shim has %u: restart the daemon, or preload its own "
        "shim",
        reply.header.version, abi::kVersion);
    size = FailWith(EPROTO);
  }
  if (size >= 0) {
    reply.size = static_cast<size_t>(size);
    if (reply.header.error != 0 && size != 0) {
      WarnOnce("the daemon refused a request: %.*s", static_cast<int>(size),
               reinterpret_cast<const char*>(reply.body.data()));
    }
    return reply.header.error;
  }

  const int error = errno;
  CloseAll(reply.descriptors);
  // The reply came, but this process had no room for its descriptors.
  if (error == EMFILE) return error;
  lost_ = true;
  return error == EPROTO ? EPROTO : EIO;
}

bool Connection::CheckLost() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const int64_t tenths = now.tv_sec * 10 + now.tv_nsec / 100'000'000;
  if (last_check_tenths_.load(std::memory_order_relaxed) == tenths) return lost();
  last_check_tenths_.store(tenths, std::memory_order_relaxed);

  const Uninterrupted uninterrupted;
  pollfd hang_up{.fd = socket_.get(), .events = POLLRDHUP};
  if (hang_up.fd < 0 || poll(&hang_up, 1, 0) > 0) lost_ = true;
  return lost();
}

}  // namespace verbsd::shim
