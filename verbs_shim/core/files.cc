#include "verbs_shim/core/files.h"

#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <mutex>

#include "verbs_shim/abi/socket.h"

namespace verbsd::shim {

constinit Table<File, kMaxFds> files;

namespace {

// Out of the way of programs that expect the low numbers, shells among them, or that go on writing
// to one that they have closed.
constexpr int kFirstPrivateFd = 384;

constinit Table<PrivateFd, kMaxFds> private_fds;
constinit Mutex mutex;

// A vfork child shares our memory and not our descriptors, so what it closes must not count.
constinit std::atomic<pid_t> owner = 0;

bool IsOurs(int fd) { return files.Get(fd) != nullptr || private_fds.Get(fd) != nullptr; }

}  // namespace

ino_t InodeOf(int fd) {
  struct stat status {};
  return syscall(SYS_fstat, fd, &status) == 0 ? status.st_ino : 0;
}

FileRef::FileRef(int fd) {
  if (files.Get(fd) == nullptr) return;
  const Uninterrupted uninterrupted;
  {
    const std::lock_guard lock(mutex);
    file_ = files.Get(fd);
    if (file_ == nullptr) return;
    ++file_->references_;
    if (InodeOf(fd) == file_->inode_) return;
    --std::exchange(file_, nullptr)->references_;
  }
  OnClosing(fd);  // It was closed behind our back, and the number is now someone else's.
}

FileRef::~FileRef() {
  if (file_ != nullptr && --file_->references_ == 0) delete file_;
}

void PrivateFd::Adopt(int fd) {
  if (fd < 0) return;
  const Uninterrupted uninterrupted;
  fd = abi::Renumber(abi::Renumber(fd, kFirstPrivateFd));
  OnClosing(fd);
  const std::lock_guard lock(mutex);
  owner = getpid();
  fd_ = fd;
  inode_ = InodeOf(fd);
  private_fds.Set(fd, this);
}

void PrivateFd::Close() {
  const int fd = checked();
  if (fd < 0) return;
  OnClosing(fd);
  syscall(SYS_close, fd);
}

int PrivateFd::checked() {
  if (const int fd = get(); fd >= 0 && InodeOf(fd) != inode_) OnClosing(fd);
  return get();
}

bool IsPrivate(int fd) {
  if (private_fds.Get(fd) == nullptr) return false;
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex);
  const PrivateFd* ours = private_fds.Get(fd);
  return ours != nullptr && ours->inode_ == InodeOf(fd);
}

int Publish(int fd, File* file) {
  fd = abi::Renumber(fd);
  OnClosing(fd);
  {
    const std::lock_guard lock(mutex);
    owner = getpid();
    file->inode_ = InodeOf(fd);
    file->references_ = 1;
    if (files.Set(fd, file)) return fd;
  }
  delete file;
  syscall(SYS_close, fd);
  return FailWith(EMFILE);
}

void OnDuplicated(int from, int to) {
  if (files.Get(from) == nullptr || owner != getpid()) return;
  const Uninterrupted uninterrupted;
  const std::lock_guard lock(mutex);
  if (File* file = files.Get(from); file != nullptr && files.Set(to, file)) ++file->references_;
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
  if (!IsOurs(fd) || owner != getpid()) return;
  const Uninterrupted uninterrupted;
  const int saved_errno = errno;
  File* file = nullptr;
  {
    const std::lock_guard lock(mutex);
    if (PrivateFd* ours = private_fds.Get(fd)) {
      ours->fd_ = -1;
      private_fds.Set(fd, nullptr);
    }
    file = files.Get(fd);
    if (file != nullptr) files.Set(fd, nullptr);
  }
  if (file != nullptr && --file->references_ == 0) delete file;
  errno = saved_errno;
}

void OnClosingRange(unsigned first, unsigned last) {
  const auto visit = [&](size_t fd, const void*) {
    if (first <= fd && fd <= last) OnClosing(static_cast<int>(fd));
  };
  files.ForEach(visit);
  private_fds.ForEach(visit);
}

// A child that drops privilege must not keep a way into its parent.
void DropPrivateFdsInChild() {
  mutex = {};
  owner = getpid();
  private_fds.ForEach([](size_t, PrivateFd* fd) { fd->Close(); });
}

}  // namespace verbsd::shim
