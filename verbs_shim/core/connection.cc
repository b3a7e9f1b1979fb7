#include "verbs_shim/core/connection.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>

#include <ctime>
#include <mutex>

namespace verbsd::shim {
namespace {

// How long the daemon may take over an answer before the program's signals are let in.
constexpr timeval kSignalDelay{.tv_sec = 1};

void CloseAll(abi::Descriptors& descriptors) {
  for (size_t i = 0; i < descriptors.count; ++i) close(descriptors.fds[i]);
  descriptors = {};
}

// As abi::ReceiveMessage. It passes over the answers to whatever else was written to the socket.
ssize_t AwaitReply(int socket, uint64_t serial, Answer& answer) {
  for (;; CloseAll(answer.received)) {
    const ssize_t size = abi::ReceiveMessage(socket, answer.reply, answer.body, answer.received);
    if (size < 0 && errno == EAGAIN) {
      Uninterrupted::AdmitSignals();
    } else if (size < 0 || answer.reply.version != abi::kVersion || answer.reply.serial == serial) {
      return size;
    }
  }
}

// The daemon gets full access to our memory. Trust root, ourselves, or the owner of a runtime
// folder that someone with power over us has put there: root, as a service manager does, or whoever
// mounted it into our container, where all outside users look alike.
bool IsTrusted(uid_t daemon, const char* dir) {
  if (daemon == 0 || daemon == geteuid() || daemon == getuid()) return true;
  const auto is_shut = [](unsigned mode) { return (mode & (S_IWGRP | S_IWOTH)) == 0; };
  struct statx folder {};
  if (statx(AT_FDCWD, dir, AT_SYMLINK_NOFOLLOW, STATX_BASIC_STATS, &folder) != 0 ||
      !S_ISDIR(folder.stx_mode) || folder.stx_uid != daemon) {
    return false;
  }
  if ((folder.stx_attributes & STATX_ATTR_MOUNT_ROOT) && is_shut(folder.stx_mode)) return true;
  struct stat parent {};
  return stat(abi::MakeDirName(dir, "/..").data(), &parent) == 0 && parent.st_uid == 0 &&
         is_shut(parent.st_mode);
}

}  // namespace

int Connection::Open() {
  const Uninterrupted uninterrupted;
  const abi::DirName dir = RuntimeDir();
  const int fd = abi::Connect(dir.data());
  if (fd < 0) {
    const int error = errno;
    if (error == EMFILE || error == ENFILE) return error;
    ComplainOnce(
        "no daemon answers in %s (%m): start `verbsd --netdev IF`, or use `verbsctl run -- "
        "PROGRAM`",
        dir.data());
    return ENODEV;
  }
  socket_.Adopt(fd);
  setsockopt(socket_.get(), SOL_SOCKET, SO_RCVTIMEO, &kSignalDelay, sizeof kSignalDelay);

  ucred daemon{};
  socklen_t size = sizeof daemon;
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &daemon, &size) == 0 &&
      IsTrusted(daemon.uid, dir.data())) {
    return 0;
  }
  ComplainOnce(
      "the daemon in %s runs as uid %u, which may not have this process's memory: set "
      "VERBSD_RUNTIME_DIR to a folder of your own",
      dir.data(), daemon.uid);
  return EACCES;
}

void Connection::Close() {
  const Uninterrupted uninterrupted;
  const int saved_errno = errno;
  lost_ = true;
  if (const int socket = socket_.checked(); socket >= 0 && shutdown(socket, SHUT_WR) == 0) {
    constexpr uint64_t kNoRequest = UINT64_MAX;
    Answer none;
    AwaitReply(socket, kNoRequest, none);
  }
  socket_.Close();
  errno = saved_errno;
}

int Connection::Call(abi::Request request, std::span<const uint8_t> body, Answer& answer, int fd) {
  if (lost()) return EIO;
  if (body.size() > abi::kMaxBody) return EINVAL;
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex_);
  const int socket = socket_.checked();
  request.serial = ++last_serial_;
  ssize_t size = -1;
  if (abi::SendMessage(socket, request, body, std::span(&fd, fd >= 0 ? 1 : 0))) {
    size = AwaitReply(socket, request.serial, answer);
  }
  if (answer.reply.version != abi::kVersion) {
    ComplainOnce(
        "the daemon has ABI version %u and the shim has %u: restart the daemon, or preload its own "
        "shim",
        answer.reply.version, abi::kVersion);
    size = FailWith(EPROTO);
  }
  if (size >= 0) {
    answer.size = static_cast<size_t>(size);
    return answer.reply.error;
  }

  const int error = errno;
  CloseAll(answer.received);
  // The reply came, but this process had no room for its descriptors.
  if (error == EBADMSG) return EMFILE;
  lost_ = true;
  return error == EPROTO ? EPROTO : EIO;
}

bool Connection::CheckLost() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
  const int64_t tenths = now.tv_sec * 10 + now.tv_nsec / 100'000'000;
  if (checked_at_.load(std::memory_order_relaxed) == tenths) return lost();
  checked_at_.store(tenths, std::memory_order_relaxed);

  const Uninterrupted uninterrupted;
  pollfd hang_up{.fd = socket_.get(), .events = POLLRDHUP};
  if (hang_up.fd < 0 || poll(&hang_up, 1, 0) > 0) lost_ = true;
  return lost();
}

}  // namespace verbsd::shim
