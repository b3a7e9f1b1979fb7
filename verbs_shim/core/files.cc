#include "verbs_shim/core/files.h"

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <mutex>

#include "verbs_shim/abi/socket.h"
#include "verbs_shim/core/readiness.h"

namespace verbsd::shim {

constinit Table<File, kMaxFds> files;

namespace {

// The shim's descriptors get high numbers, since some programs, such as shells, expect the low ones
// to be free, and others go on writing to a descriptor that they have closed.
constexpr int kFirstPrivateFd = 384;

constinit Table<PrivateFd, kMaxFds> private_fds;
constinit Mutex mutex;
constinit uint64_t last_serial = 0;

// A vfork child shares these tables but not the descriptors, so only this process may update them.
constinit std::atomic<pid_t> owner = 0;

// Every epoll instance, eventfd and timerfd has the same inode, so ours are told apart by their
// signal for O_ASYNC, which none of them can use.
constexpr int kMarkOfEventFiles = SIGSYS;

uint64_t IdentityOf(int fd, File::Kind kind) {
  const bool is_epoll = kind == File::Kind::kCmChannel || kind == File::Kind::kAsyncEvents;
  return InodeOf(fd) + (is_epoll ? syscall(SYS_fcntl, fd, F_GETSIG) : 0);
}

}  // namespace

ino_t InodeOf(int fd) {
  struct stat status {};
  return syscall(SYS_fstat, fd, &status) == 0 ? status.st_ino : 0;
}

File::~File() {
  if (replaced_ != nullptr && --replaced_->references_ == 0) delete replaced_;
}

FileRef::FileRef(int fd) {
  if (files.Get(fd) == nullptr) return;
  const Uninterrupted uninterrupted;
  {
    const std::lock_guard lock(mutex);
    file_ = files.Get(fd);
    if (file_ == nullptr) return;
    ++file_->references_;
    if (IdentityOf(fd, file_->kind_) == file_->identity_) return;
    --file_->references_;
    file_ = nullptr;
  }
  OnClosing(fd);  // It was closed without the shim's wrapper, and the number may have been reused.
}

FileRef::~FileRef() {
  if (file_ != nullptr && --file_->references_ == 0) delete file_;
}

void PrivateFd::Adopt(int fd) {
  if (fd < 0) return;
  const Uninterrupted uninterrupted;
  if (const int old = GetChecked(); old >= 0) {
    syscall(SYS_dup3, fd, old, O_CLOEXEC);
    syscall(SYS_close, std::exchange(fd, old));
  } else {
    fd = abi::Renumber(abi::Renumber(fd, kFirstPrivateFd));
    OnClosing(fd);
  }
  const std::lock_guard lock(mutex);
  owner = getpid();
  fd_ = fd;
  inode_ = InodeOf(fd);
  private_fds.Set(fd, this);
}

void PrivateFd::Close() {
  const int fd = GetChecked();
  if (fd < 0) return;
  OnClosing(fd);
  syscall(SYS_close, fd);
}

int PrivateFd::GetChecked() {
  if (const int fd = get(); fd >= 0 && InodeOf(fd) != inode_) OnClosing(fd);
  return get();
}

bool IsPrivateFd(int fd) {
  if (private_fds.Get(fd) == nullptr) return false;
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex);
  const PrivateFd* private_fd = private_fds.Get(fd);
  return private_fd != nullptr && private_fd->inode_ == InodeOf(fd);
}

// A vfork child is about to exec, which closes them all.
bool IsSpared(int fd) { return IsPrivateFd(fd) && owner == getpid(); }

void Vacate(int fd) {
  if (!IsSpared(fd)) return;
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex);
  PrivateFd* private_fd = private_fds.Get(fd);
  if (private_fd == nullptr) return;
  auto moved = static_cast<int>(syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, kFirstPrivateFd));
  if (moved < 0)
    moved = static_cast<int>(syscall(SYS_fcntl, fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1));
  private_fds.Set(fd, nullptr);
  if (moved >= 0) private_fds.Set(moved, private_fd);
  private_fd->fd_ = moved;
  syscall(SYS_close, fd);
}

int InstallFile(int fd, File* file) {
  fd = abi::Renumber(fd);
  OnClosing(fd);
  {
    const std::lock_guard lock(mutex);
    owner = getpid();
    file->identity_ = IdentityOf(fd, file->kind_);
    file->serial_ = ++last_serial;
    file->references_ = 1;
    if (files.Set(fd, file) == 0) return fd;
  }
  delete file;
  syscall(SYS_close, fd);
  return FailWith(EMFILE);
}

int InstallEventFile(int source, File* file) {
  const int fd = NewEventDescriptor();
  const int error =
      fd < 0 || fcntl(fd, F_SETSIG, kMarkOfEventFiles) != 0 ? errno : AddEventSource(fd, source);
  if (error == 0) return InstallFile(fd, file);
  close(fd);
  delete file;
  return FailWith(error);
}

bool ReplaceFile(int fd, File& old, File* file) {
  {
    const std::lock_guard lock(mutex);
    if (files.Get(fd) == &old) {
      file->identity_ = old.identity_;
      file->serial_ = ++last_serial;
      file->replaced_ = &old;
      file->references_ = 1;
      return files.Set(fd, file) == 0;
    }
  }
  delete file;
  return false;
}

int AfterDup(int from, int to) {
  if (to < 0 || to == from) return to;
  OnClosing(to);
  if (files.Get(from) == nullptr || owner != getpid()) return to;
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex);
  File* file = files.Get(from);
  if (file != nullptr && files.Set(to, file) == 0) ++file->references_;
  return to;
}

void ReleaseIfLast(int fd) {
  if (files.Get(fd) == nullptr || owner != getpid()) return;
  const Uninterrupted uninterrupted;
  const FileRef file(fd);
  if (!file) return;
  {
    const std::lock_guard lock(mutex);
    constexpr unsigned kDescriptorAndThisCall = 2;
    if (file->references_ != kDescriptorAndThisCall) return;
    file->closing_ = true;
  }
  file->Release();
}

void OnClosing(int fd) {
  if ((files.Get(fd) == nullptr && private_fds.Get(fd) == nullptr) || owner != getpid()) return;
  const Uninterrupted uninterrupted;
  const int saved_errno = errno;
  File* file = nullptr;
  {
    const std::lock_guard lock(mutex);
    if (PrivateFd* private_fd = private_fds.Get(fd)) {
      private_fd->fd_ = -1;
      private_fds.Set(fd, nullptr);
    }
    file = files.Get(fd);
    if (file != nullptr) files.Set(fd, nullptr);
  }
  if (file != nullptr && --file->references_ == 0) delete file;
  errno = saved_errno;
}

void OnClosingRange(unsigned first, unsigned last) {
  files.ForEach([&](size_t fd, const File*) {
    if (first <= fd && fd <= last) OnClosing(static_cast<int>(fd));
  });
}

unsigned CloseAroundPrivateFds(unsigned first, unsigned last) {
  const int saved_errno = errno;
  private_fds.ForEach([&](size_t fd, const PrivateFd*) {
    if (fd < first || fd > last || !IsSpared(static_cast<int>(fd))) return;
    while (first < fd) syscall(SYS_close, first++);
    ++first;
  });
  errno = saved_errno;
  return first;
}

// A child that drops privilege must not keep access to its parent's memory or sessions.
void DropPrivateFdsInChild() {
  mutex = {};
  owner = getpid();
  private_fds.ForEach([](size_t, PrivateFd* fd) { fd->Close(); });
}

}  // namespace verbsd::shim
