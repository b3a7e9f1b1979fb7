#include "verbs_shim/verbs/netlink_socket.h"

#include <fcntl.h>
#include <linux/netlink.h>

namespace verbsd::shim {

// With no daemon, the socket fails as it does when Linux has not loaded ib_core.
int NetlinkSocket::Open(int flags) {
  const Uninterrupted uninterrupted;
  auto* socket = new NetlinkSocket;
  if (socket == nullptr) return FailWith(ENOMEM);
  ReplyMessage reply;
  int error = socket->connection_.Open();
  if (error == 0) {
    error = socket->connection_.Call({.call = abi::Call::kOpenNetlink}, VisibleDevices(), reply);
  }
  if (error != 0) {
    delete socket;
    return FailWith(error == ENODEV ? EPROTONOSUPPORT : error);
  }
  const int fd = reply.descriptors.fds[0];
  if (flags & SOCK_NONBLOCK) fcntl(fd, F_SETFL, O_NONBLOCK);
  return InstallFile(fd, socket);
}

bool NetlinkSocket::Is(int fd) {
  const FileRef file(fd);
  return file && file->kind() == Kind::kNetlink;
}

// The daemon sends no notifications, so a socket may join no group.
int NetlinkSocket::Bind(const sockaddr* address, socklen_t size) {
  if (size < sizeof(sockaddr_nl)) return FailWith(EINVAL);
  return reinterpret_cast<const sockaddr_nl*>(address)->nl_groups == 0 ? 0 : FailWith(EOPNOTSUPP);
}

int NetlinkSocket::Write(int /*fd*/, std::span<const uint8_t> written) {
  ReplyMessage reply;
  return connection_.Call({.call = abi::Call::kNetlink}, written, reply);
}

}  // namespace verbsd::shim
