#pragma once

#include <string>

#include "datapath/os/posix.h"

namespace verbsd {

// A sparse memfd that the daemon shares with a client. Its size is sealed, so that the client
// cannot truncate it and make us fault. The kernel charges a page to whoever touches it first, and
// a client may keep the file for ever, so the destructor frees every page.
class SharedFile {
 public:
  SharedFile(const char* name, uint64_t size, const std::string& doing)
      : file_(CheckCall(memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING), doing)), size_(size) {
    CheckCall(ftruncate(fd(), static_cast<off_t>(size)), doing);
    CheckCall(fcntl(fd(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL), doing);
  }
  SharedFile(SharedFile&&) = delete;
  ~SharedFile() {
    // A hole that ended with the file would leave a partial last page in place.
    if (!left_to_client_) FreePages(0, INT64_MAX);
  }

  int fd() const { return file_.get(); }
  uint64_t size() const { return size_; }

  // Keeps the destructor from freeing the pages.
  void LeaveToClient() { left_to_client_ = true; }
  // The range then reads as zeros. Returns false if the kernel cannot punch holes, as gVisor
  // cannot.
  bool FreePages(uint64_t offset, uint64_t size) const {
    return fallocate(fd(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                     static_cast<off_t>(size)) == 0;
  }

 private:
  UniqueFd file_;
  uint64_t size_;
  bool left_to_client_ = false;
};

// Maps memory on a client's behalf, and throws unless some address space is then left. Under
// RLIMIT_AS, clients could otherwise take what a worker needs for its heap.
inline Mapping MapForClient(int fd, size_t size, off_t offset = 0) {
  constexpr size_t kHeadroom = 16 << 20;
  const Mapping headroom(fd, kHeadroom);
  return {fd, size, offset};
}

}  // namespace verbsd
