#pragma once

#include <atomic>
#include <cstdint>

#include "verbs_shim/core/files.h"
#include "verbs_shim/verbs/queues.h"

namespace verbsd::shim {

// The program's side of abi::Doorbells. It makes a system call only when the worker must wake.
class Doorbell {
 public:
  // Takes ownership of `eventfd`. Returns an errno.
  int Attach(int arena, int eventfd);
  void Close() { eventfd_.Close(); }

  // Tells the worker that a QP has work.
  void Ring(uint32_t qp_handle);
  // Tells the worker where the program runs.
  void PublishCpu();

  // A thread that polls empty CQs in a tight loop is only waiting, so a worker on its core may have
  // that core. The shim calls the first of these for each empty poll, and the second for each post
  // and each other poll.
  void OnEmptyPoll();
  static void OnProgress() { idleness_.empty_polls = 0; }

 private:
  struct Idleness {
    uint32_t empty_polls;
    int64_t checked_at_ns;
  };

  abi::Doorbells& shared() const { return *static_cast<abi::Doorbells*>(memory_.data()); }
  bool TryHandOverCore();
  void WriteEventfd() const;

  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local Idleness idleness_{};

  SharedMemory memory_;
  PrivateFd eventfd_;
  std::atomic<uint32_t> news_seen_ = 0;
};

}  // namespace verbsd::shim
