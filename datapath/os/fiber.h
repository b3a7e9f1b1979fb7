#pragma once

#include <cstddef>
#include <functional>

#include <boost/context/fiber.hpp>

namespace verbsd::datapath {

// A function with a stack of its own. It may be suspended on one thread and resumed on another, so
// it must not keep the address of a thread-local variable across Suspend.
class Fiber {
 public:
  explicit Fiber(std::function<void()> body);
  Fiber(Fiber&&) = delete;

  // Runs the body until it suspends or returns. Returns false once it has returned.
  bool Resume();
  // The body calls this, to return from Resume.
  void Suspend();

 private:
  // One side of a switch, with what the sanitizers have to be told of it.
  struct Side {
    boost::context::fiber continuation;
    const void* stack = nullptr;
    size_t stack_size = 0;
    void* fake_stack = nullptr;
    void* thread_state = nullptr;
  };

  static void BeginSwitch(Side& from, const Side& to);
  static void EndSwitch(Side& from, const Side& to);

  Side body_;
  Side caller_;
};

}  // namespace verbsd::datapath
