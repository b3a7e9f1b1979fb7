#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>
#include <span>

#include "verbs_shim/core/support.h"

// Which of the process's descriptors are the shim's business.
namespace verbsd::shim {

// What stands behind a descriptor that the application was given in place of a device.
class File : public Allocated {
 public:
  enum class Kind : uint8_t { kDevice, kCmChannel };

  File(Kind kind, dev_t device_number) : kind_(kind), device_number_(device_number) {}
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  virtual ~File() = default;

  Kind kind() const { return kind_; }
  dev_t device_number() const { return device_number_; }
  ino_t inode() const { return inode_; }
  // Its last descriptor is being closed.
  bool closing() const { return closing_; }

  // Carries out a command that was written to it. Returns an errno.
  virtual int Execute(std::span<const uint8_t> written) = 0;

 private:
  friend class FileRef;
  friend int Publish(int fd, File* file);
  friend void OnDuplicated(int from, int to);
  friend void ReleaseIfLast(int fd);
  friend void OnClosing(int fd);

  // The slow part of closing, for a file that must answer commands meanwhile.
  virtual void Release() {}

  Kind kind_;
  dev_t device_number_;
  ino_t inode_ = 0;
  std::atomic<unsigned> references_ = 0;
  std::atomic<bool> closing_ = false;
};

// Keeps a descriptor's file alive, though another thread may close it. Empty if it is not ours.
class FileRef {
 public:
  explicit FileRef(int fd);
  FileRef(const FileRef&) = delete;
  FileRef& operator=(const FileRef&) = delete;
  ~FileRef();

  explicit operator bool() const { return file_ != nullptr; }
  File* operator->() const { return file_; }
  File& operator*() const { return *file_; }

 private:
  File* file_ = nullptr;
};

// A descriptor that the shim keeps for itself, and that a forked child does not get. Programs close
// descriptors they never opened; if one does, this forgets its number.
class PrivateFd {
 public:
  constexpr PrivateFd() = default;
  PrivateFd(const PrivateFd&) = delete;
  PrivateFd& operator=(const PrivateFd&) = delete;

  // It may give the descriptor another number.
  void Adopt(int fd);
  void Close();
  // -1 once it is closed.
  int get() const { return fd_.load(std::memory_order_relaxed); }
  // The same, and also notices a close that went around the C library.
  int checked();

 private:
  friend bool IsPrivate(int fd);
  friend void OnClosing(int fd);

  std::atomic<int> fd_ = -1;
  ino_t inode_ = 0;
};

inline constexpr size_t kMaxFds = 1 << 20;
extern constinit Table<File, kMaxFds> files;

// Zero if the descriptor is not open.
ino_t InodeOf(int fd);

// Whether it is a PrivateFd.
bool IsPrivate(int fd);

// Makes `fd` stand for `file`. Returns its number, which may be another, or gives both up and
// fails.
int Publish(int fd, File* file);

// What the wrappers report. For a descriptor that is not ours, they only look it up.
void OnDuplicated(int from, int to);
void ReleaseIfLast(int fd);
void OnClosing(int fd);
void OnClosingRange(unsigned first, unsigned last);

void DropPrivateFdsInChild();

}  // namespace verbsd::shim
