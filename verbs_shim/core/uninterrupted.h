#pragma once

namespace verbsd::shim {

// Makes a scope as atomic as the system call that it emulates, by blocking the thread's signals and
// disabling its cancellation. Either could abandon a lock or a half-sent request, and a signal
// handler could re-enter the shim. Such scopes may nest.
class Uninterrupted {
 public:
  Uninterrupted();
  Uninterrupted(Uninterrupted&&) = delete;
  ~Uninterrupted();

  // Unblocks signals early, so that a program whose daemon is stuck can still be stopped.
  static void UnblockSignals();
};

}  // namespace verbsd::shim
