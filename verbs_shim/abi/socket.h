#pragma once

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/types.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <span>

#include "verbs_shim/abi/messages.h"

// A message on the control socket has a header, a body and up to kMaxDescriptors descriptors.
namespace verbsd::abi {

struct Descriptors {
  std::array<int, kMaxDescriptors> fds{-1, -1, -1};
  size_t count = 0;
};

// Gives a descriptor a number of at least `lowest`, if one is free, and returns its number. By
// default that keeps it off the number of a standard stream that the program has closed.
inline int Renumber(int fd, int lowest = STDERR_FILENO + 1) {
  if (fd < 0 || fd >= lowest) return fd;
  const int moved = fcntl(fd, F_DUPFD_CLOEXEC, lowest);
  if (moved < 0) return fd;
  close(fd);
  return moved;
}

template <typename Header>
bool SendMessage(int socket, const Header& header, std::span<const uint8_t> body,
                 std::span<const int> fds) {
  std::array<iovec, 2> parts{{{const_cast<Header*>(&header), sizeof header},
                              {const_cast<uint8_t*>(body.data()), body.size()}}};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * kMaxDescriptors)> control{};
  msghdr message{.msg_iov = parts.data(), .msg_iovlen = parts.size()};
  if (!fds.empty()) {
    message.msg_control = control.data();
    message.msg_controllen = CMSG_SPACE(fds.size_bytes());
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_len = CMSG_LEN(fds.size_bytes());
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(rights), fds.data(), fds.size_bytes());
  }
  while (sendmsg(socket, &message, MSG_NOSIGNAL) < 0) {
    if (errno != EINTR) return false;
  }
  return true;
}

// Returns the size of the body, or -1 and errno: ECONNRESET at end of file, EBADMSG if the message
// is too short or too long, EMFILE if this process has no room for its descriptors. The caller owns
// the descriptors that did arrive either way.
template <typename Header>
ssize_t ReceiveMessage(int socket, Header& header, std::span<uint8_t> body, Descriptors& received) {
  std::array<iovec, 2> parts{{{&header, sizeof header}, {body.data(), body.size()}}};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int) * kMaxDescriptors)> control{};
  msghdr message{.msg_iov = parts.data(),
                 .msg_iovlen = parts.size(),
                 .msg_control = control.data(),
                 .msg_controllen = CMSG_LEN(sizeof(int) * kMaxDescriptors)};
  ssize_t size = 0;
  while ((size = recvmsg(socket, &message, MSG_CMSG_CLOEXEC)) < 0) {
    if (errno != EINTR) return -1;
  }
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message); rights && rights->cmsg_type == SCM_RIGHTS) {
    received.count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    std::memcpy(received.fds.data(), CMSG_DATA(rights), received.count * sizeof(int));
  }
  if (size < ssize_t{sizeof header} || (message.msg_flags & (MSG_TRUNC | MSG_CTRUNC))) {
    const bool no_room = (message.msg_flags & MSG_CTRUNC) && received.count < kMaxDescriptors;
    errno = size == 0 ? ECONNRESET : no_room ? EMFILE : EBADMSG;
    return -1;
  }
  return size - ssize_t{sizeof header};
}

}  // namespace verbsd::abi
