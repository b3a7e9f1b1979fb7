#include "datapath/os/fiber.h"

#include <utility>

#include <boost/context/protected_fixedsize_stack.hpp>

#include "datapath/os/thread_sanitizer.h"

// These are null unless the program has AddressSanitizer's run time.
extern "C" {
// NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
[[gnu::weak]] void __sanitizer_start_switch_fiber(void** fake_stack, const void* to, size_t size);
[[gnu::weak]] void __sanitizer_finish_switch_fiber(void* fake_stack, const void** from,
                                                   size_t* size);
// NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp,readability-identifier-naming)
}

namespace verbsd::datapath {

Fiber::Fiber(std::function<void()> body) {
  constexpr size_t kStackSize = size_t{2} << 20;
  boost::context::protected_fixedsize_stack allocator(kStackSize);
  const boost::context::stack_context stack = allocator.allocate();
  body_.stack = static_cast<char*>(stack.sp) - stack.size;
  body_.stack_size = stack.size;
  body_.thread_state = AnnotateNewFiber();
  // Making a fiber enters its stack and comes back, which the sanitizers must be told too.
  BeginSwitch(caller_, body_);
  body_.continuation = {std::allocator_arg,
                        boost::context::preallocated(stack.sp, stack.size, stack), allocator,
                        [this, body = std::move(body)](boost::context::fiber&& caller) {
                          caller_.continuation = std::move(caller);
                          EndSwitch(caller_, body_);
                          body();
                          BeginSwitch(body_, caller_);
                          return std::move(caller_.continuation);
                        }};
  EndSwitch(caller_, body_);
  BeginSwitch(body_, caller_);
  EndSwitch(body_, caller_);
}

bool Fiber::Resume() {
  BeginSwitch(caller_, body_);
  body_.continuation = std::move(body_.continuation).resume();
  EndSwitch(body_, caller_);
  return static_cast<bool>(body_.continuation);
}

void Fiber::Suspend() {
  BeginSwitch(body_, caller_);
  caller_.continuation = std::move(caller_.continuation).resume();
  EndSwitch(caller_, body_);
}

void Fiber::BeginSwitch(Side& from, const Side& to) {
  if (__sanitizer_start_switch_fiber != nullptr) {
    __sanitizer_start_switch_fiber(&from.fake_stack, to.stack, to.stack_size);
  }
  AnnotateFiberSwitch(from.thread_state, to.thread_state);
}

void Fiber::EndSwitch(Side& from, const Side& to) {
  if (__sanitizer_finish_switch_fiber != nullptr) {
    __sanitizer_finish_switch_fiber(to.fake_stack, &from.stack, &from.stack_size);
  }
}

}  // namespace verbsd::datapath
