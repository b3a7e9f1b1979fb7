#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <span>

#include "verbs_shim/core/support.h"

// Tracks the descriptors that the shim emulates, and those that it keeps for itself.
namespace verbsd::shim {

// The state behind a descriptor that the shim emulates, like the kernel's struct file.
class File : public NoThrowNew {
 public:
  enum class Kind : uint8_t { kDevice, kCmChannel, kAsyncEvents, kNetlink };

  // Only a file of /dev/infiniband has a device number.
  explicit File(Kind kind, dev_t device_number = 0) : kind_(kind), device_number_(device_number) {}
  virtual ~File();

  Kind kind() const { return kind_; }
  dev_t device_number() const { return device_number_; }
  // Tells this file from any later one that gets its descriptor's number.
  uint64_t serial() const { return serial_; }
  // Whether its last descriptor is being closed.
  bool closing() const { return closing_; }

  // Executes a command that the application wrote to the file's descriptor. Returns an errno.
  virtual int Write(int fd, std::span<const uint8_t> written) = 0;

 private:
  friend class FileRef;
  friend int InstallFile(int fd, File* file);
  friend bool ReplaceFile(int fd, File& old, File* file);
  friend int AfterDup(int from, int to);
  friend void ReleaseIfLast(int fd);
  friend void OnClosing(int fd);

  // Does the slow part of closing while the descriptor is still open and can refuse commands.
  virtual void Release() {}

  Kind kind_;
  dev_t device_number_;
  uint64_t identity_ = 0;  // It tells whether the descriptor still is this file.
  uint64_t serial_ = 0;
  File* replaced_ = nullptr;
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
// close descriptors that they never opened. libc's functions spare this one, and if a bare system
// call closes it, it counts as closed.
class PrivateFd {
 public:
  // Takes ownership of `fd`, and may renumber it. If this is open, `fd` takes over its number.
  void Adopt(int fd);
  void Close();
  // Returns -1 once the descriptor is closed.
  int get() const { return fd_.load(std::memory_order_relaxed); }
  // Like get(), but makes a system call to detect a close that bypassed libc.
  int GetChecked();

 private:
  friend bool IsPrivateFd(int fd);
  friend void Vacate(int fd);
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
// The same, with a new event descriptor that is readable whenever `source` is.
int InstallEventFile(int source, File* file);
// Binds a new file to a descriptor, unless another has just replaced `old`. It takes ownership of
// `file`, and keeps `old` alive for the threads that may still be looking at it.
bool ReplaceFile(int fd, File& old, File* file);

// The libc wrappers call these. For an untracked descriptor they only look it up, with no lock.
int AfterDup(int from, int to);  // `to` is the result of the call, and is returned.
bool IsSpared(int fd);
// Moves a PrivateFd out of the way of a dup2.
void Vacate(int fd);
void ReleaseIfLast(int fd);
void OnClosing(int fd);
void OnClosingRange(unsigned first, unsigned last);
// Closes the start of a range, up to its last PrivateFd. Returns where the rest starts.
unsigned CloseAroundPrivateFds(unsigned first, unsigned last);

void DropPrivateFdsInChild();

}  // namespace verbsd::shim
