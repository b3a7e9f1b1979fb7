#pragma once

#include <fcntl.h>
#include <sys/epoll.h>

#include <cerrno>

// The descriptor that a program polls for events is an epoll instance, which is readable while one
// of its sources is readable or has hung up. So the daemon's death reads as an event, and the shim
// can change the sources while the program's own epoll sets keep the descriptor.
namespace verbsd::shim {

inline int NewEventDescriptor() { return epoll_create1(EPOLL_CLOEXEC); }

// Returns an errno.
inline int AddEventSource(int descriptor, int source) {
  epoll_event readable{.events = EPOLLIN};
  return epoll_ctl(descriptor, EPOLL_CTL_ADD, source, &readable) == 0 ? 0 : errno;
}

inline void RemoveEventSource(int descriptor, int source) {
  epoll_ctl(descriptor, EPOLL_CTL_DEL, source, nullptr);
}

inline bool IsNonBlocking(int descriptor) {
  const int flags = fcntl(descriptor, F_GETFL);
  return flags >= 0 && (flags & O_NONBLOCK) != 0;
}

}  // namespace verbsd::shim
