#pragma once

#include "verbs_shim/abi/messages.h"

namespace verbsd::shim {

// While one of these exists, a thread that writes to the pages waits, even within a system call. It
// then writes to whatever is mapped there. This needs userfaultfd, which Linux allows with
// CAP_SYS_PTRACE, with access to /dev/userfaultfd, or if vm.unprivileged_userfaultfd is set.
class WriteBarrier {
 public:
  // The calling thread must not write to the pages itself.
  explicit WriteBarrier(abi::PageRange pages);
  WriteBarrier(WriteBarrier&&) = delete;
  ~WriteBarrier();

  bool holds() const { return holds_; }

 private:
  abi::PageRange pages_;
  int fd_;
  bool holds_ = false;
};

}  // namespace verbsd::shim
