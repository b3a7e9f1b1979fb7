#include "verbs_shim/core/uninterrupted.h"

#include <pthread.h>

#include <csignal>
#include <initializer_list>

namespace verbsd::shim {
namespace {

// What the outermost Uninterrupted of this thread must restore.
[[gnu::tls_model("initial-exec")]] constinit thread_local struct {
  unsigned depth = 0;
  int cancel_state = 0;
  sigset_t mask{};
} outermost;

}  // namespace

// On Linux, sigprocmask acts on one thread. Before glibc 2.32, pthread_sigmask is not in libc.
Uninterrupted::Uninterrupted() {
  if (outermost.depth == 0) {
    sigset_t deferred;
    sigfillset(&deferred);
    // The kernel kills a process that has blocked the signal for one of its own faults.
    for (const int fault : {SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP}) {
      sigdelset(&deferred, fault);
    }
    sigprocmask(SIG_BLOCK, &deferred, &outermost.mask);
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &outermost.cancel_state);
  }
  ++outermost.depth;
}

Uninterrupted::~Uninterrupted() {
  const auto saved = outermost;  // If signals are unblocked, a handler may soon overwrite it.
  if (--outermost.depth != 0) return;
  pthread_setcancelstate(saved.cancel_state, nullptr);
  sigprocmask(SIG_SETMASK, &saved.mask, nullptr);
}

void Uninterrupted::UnblockSignals() { sigprocmask(SIG_SETMASK, &outermost.mask, nullptr); }

}  // namespace verbsd::shim
