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
  // Call this when the program arms a CQ.
  void OnArmed();

  // A thread that polls empty CQs in a tight loop is only waiting, so a worker on its core may have
  // that core. The shim calls the first of these for each empty poll, and the second for each post
  // and each other poll.
  void OnEmptyPoll();
  static void OnProgress() { idleness_.empty_polls = 0; }

  // A thread that is about to sleep has posted all that it had, so its worker need nap no longer.
  static void OnSleeping();
  // The same, for a thread that will sleep only if it has nothing to read from `fd`.
  static void OnReading(int fd);

 private:
  struct Idleness {
    uint32_t empty_polls;
    int64_t checked_at_ns;
    // The state of a worker that was napping when this thread last posted or armed. The device may
    // have been closed since, so only the kernel may use the address.
    const std::atomic<uint32_t>* napping;
    bool has_event_loop;  // Such a thread reads only what is ready.
  };

  abi::Doorbells& shared() const { return *shared_; }
  void PublishCpu();
  void NoteNap();
  bool TryHandOverCore();
  void WriteEventfd() const;

  [[gnu::tls_model("initial-exec")]] static inline constinit thread_local Idleness idleness_{};

  abi::Doorbells* shared_ = nullptr;
  PrivateFd eventfd_;
  std::atomic<uint32_t> news_seen_ = 0;
};

}  // namespace verbsd::shim
