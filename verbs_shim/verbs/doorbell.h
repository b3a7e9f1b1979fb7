#pragma once

#include <atomic>
#include <cstdint>

#include "verbs_shim/abi/rings.h"
#include "verbs_shim/core/files.h"

namespace verbsd::shim {

// The program's side of abi::Doorbells. It makes a system call only when the worker must wake.
class Doorbell {
 public:
  // Takes ownership of `eventfd`.
  void Adopt(int eventfd) { eventfd_.Adopt(eventfd); }
  void Attach(abi::Doorbells& shared) { shared_ = &shared; }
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

  abi::Doorbells& shared() const { return *shared_; }
  bool TryHandOverCore();
  void WriteEventfd() const;

  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local Idleness idleness_{};

  abi::Doorbells* shared_ = nullptr;
  PrivateFd eventfd_;
  std::atomic<uint32_t> news_seen_ = 0;
};

}  // namespace verbsd::shim
