#pragma once

#include <ctime>

namespace verbsd::daemon {

// Closing a descriptor that a client has sent can block: a socket lingers for as long as its owner
// has asked. The kernel closes those that we never read, so they cannot all be disarmed first. A
// signal ends that wait, and other system calls restart after it.
class Impatience {
 public:
  // While one lives, the thread that made the Impatience is signalled every few milliseconds.
  class Spell {
   public:
    explicit Spell(const Impatience& impatience);
    Spell(const Spell&) = delete;
    Spell& operator=(const Spell&) = delete;
    ~Spell();

   private:
    timer_t timer_;
  };

  Impatience();
  Impatience(const Impatience&) = delete;
  Impatience& operator=(const Impatience&) = delete;
  ~Impatience() { timer_delete(timer_); }

 private:
  timer_t timer_{};
};

}  // namespace verbsd::daemon
