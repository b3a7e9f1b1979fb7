#pragma once

namespace verbsd::shim {

// Makes a piece of the shim as atomic as the system call that it stands for. While one lives, its
// thread cannot be cancelled and runs no signal handler, either of which could abandon a lock or a
// half-made request, or call the shim again. They may nest.
class Uninterrupted {
 public:
  Uninterrupted();
  Uninterrupted(const Uninterrupted&) = delete;
  Uninterrupted& operator=(const Uninterrupted&) = delete;
  ~Uninterrupted();

  // Lets signals in again, so that a program whose daemon is stuck can still be stopped.
  static void AdmitSignals();
};

}  // namespace verbsd::shim
