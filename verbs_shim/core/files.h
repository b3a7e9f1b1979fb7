#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <span>

#include "verbs_shim/core/support.h"

// Tracks the descriptors that the shim emulates, and those that it keeps for itself.
namespace verbsd::shim {

// The state behind an open file of /dev/infiniband, like the kernel's struct file.
class File : public NoThrowNew {
 public:
  enum class Kind : uint8_t { kDevice, kCmChannel };

  File(Kind kind, dev_t device_number) : kind_(kind), device_number_(device_number) {}
  virtual ~File() = default;

  Kind kind() const { return kind_; }
  dev_t device_number() const { return device_number_; }
  ino_t inode() const { return inode_; }
  // Whether its last descriptor is being closed.
  bool closing() const { return closing_; }

  // Executes a command that the application wrote to the file. Returns an errno.
  virtual int Execute(std::span<const uint8_t> written) = 0;

 private:
  friend class FileRef;
  friend int InstallFile(int fd, File* file);
  friend int AfterDup(int from, int to);
  friend void ReleaseIfLast(int fd);
  friend void OnClosing(int fd);

  // Does the slow part of closing while the descriptor is still open and can refuse commands.
  virtual void Release() {}

  Kind kind_;
  dev_t device_number_;
  ino_t inode_ = 0;
  std::atomic<unsigned> references_ = 0;
  std::atomic<bool> closing_ = false;
};

// Keeps a descriptor's File alive even if another thread closes it. It is empty if there is none.
class FileRef {
 public:
  explicit FileRef(int fd);
  FileRef(FileRef&&) = delete;
  ~FileRef();

  explicit operator bool() const { return file_ != nullptr; }
  File* operator->() const { return file_; }
  File& operator*() const { return *file_; }

 private:
  File* file_ = nullptr;
};

// A descriptor that the shim keeps for itself, and that a forked child does not get. Some programs
// close descriptors that they never opened, and this one then counts as closed.
class PrivateFd {
 public:
  // Takes ownership of `fd`, and may renumber it.
  void Adopt(int fd);
  void Close();
  // Returns -1 once the descriptor is closed.
  int get() const { return fd_.load(std::memory_order_relaxed); }
  // Like get(), but makes a system call to detect a close that bypassed libc.
  int GetChecked();

 private:
  friend bool IsPrivateFd(int fd);
  friend void OnClosing(int fd);

  std::atomic<int> fd_ = -1;
  ino_t inode_ = 0;
};

inline constexpr size_t kMaxFds = 1 << 20;
extern constinit Table<File, kMaxFds> files;

// Returns zero if the descriptor is not open.
ino_t InodeOf(int fd);

bool IsPrivateFd(int fd);

// Takes ownership of both, and binds them. Returns the descriptor's new number, or -1 and errno.
int InstallFile(int fd, File* file);

// The libc wrappers call these. For an untracked descriptor they only look it up, with no lock.
int AfterDup(int from, int to);  // `to` is the result of the call, and is returned.
void ReleaseIfLast(int fd);
void OnClosing(int fd);
void OnClosingRange(unsigned first, unsigned last);

void DropPrivateFdsInChild();

}  // namespace verbsd::shim
