#include <poll.h>
#include <sys/epoll.h>
#include <sys/select.h>

#include "verbs_shim/verbs/doorbell.h"

// Wrappers for the calls in which an event loop sleeps. They only tell a napping worker that the
// thread has posted all that it had.
using namespace verbsd;

#pragma GCC visibility push(default)
extern "C" {

int epoll_wait(int poller, epoll_event* events, int room, int timeout) {
  if (timeout != 0) shim::Doorbell::OnSleeping();
  return VERBSD_NEXT(epoll_wait)(poller, events, room, timeout);
}

int epoll_pwait(int poller, epoll_event* events, int room, int timeout, const sigset_t* mask) {
  if (timeout != 0) shim::Doorbell::OnSleeping();
  return VERBSD_NEXT(epoll_pwait)(poller, events, room, timeout, mask);
}

int poll(pollfd* fds, nfds_t count, int timeout) {
  if (timeout != 0) shim::Doorbell::OnSleeping();
  return VERBSD_NEXT(poll)(fds, count, timeout);
}

int ppoll(pollfd* fds, nfds_t count, const timespec* timeout, const sigset_t* mask) {
  shim::Doorbell::OnSleeping();
  return VERBSD_NEXT(ppoll)(fds, count, timeout, mask);
}

int select(int count, fd_set* readable, fd_set* writable, fd_set* exceptional, timeval* timeout) {
  shim::Doorbell::OnSleeping();
  return VERBSD_NEXT(select)(count, readable, writable, exceptional, timeout);
}

}  // extern "C"
#pragma GCC visibility pop
