#include <linux/netlink.h>
#include <sys/socket.h>
#include <unistd.h>

#include "verbs_shim/verbs/netlink_socket.h"

// Wrappers for libc's socket functions, which make a NetlinkSocket look like the kernel's. The
// one for bind is in wrap_tcp_ports.cc.
namespace verbsd::shim {
namespace {

auto* NextSend() { return VERBSD_NEXT(send); }
auto* NextSendto() { return VERBSD_NEXT(sendto); }
auto* NextSendmsg() { return VERBSD_NEXT(sendmsg); }
auto* NextRecvfrom() { return VERBSD_NEXT(recvfrom); }
auto* NextRecvmsg() { return VERBSD_NEXT(recvmsg); }

// dlsym is not safe in a signal handler. These are not called, since librspreload's crash
// until it has set itself up.
[[gnu::constructor]] void FindNextSocketFunctions() {
  NextSend();
  NextSendto();
  NextSendmsg();
  NextRecvfrom();
  NextRecvmsg();
}

// The kernel's port is zero.
void GiveNetlinkAddress(uint32_t port, void* out, socklen_t* size) {
  if (out == nullptr) return;
  const sockaddr_nl address{.nl_family = AF_NETLINK, .nl_pid = port};
  std::memcpy(out, &address, std::min<size_t>(*size, sizeof address));
  *size = sizeof address;
}

ssize_t WriteGathered(int fd, std::span<const iovec> parts) {
  std::array<uint8_t, abi::kMaxBody> datagram;
  size_t size = 0;
  for (const iovec& part : parts) {
    if (part.iov_len > datagram.size() - size) return FailWith(EMSGSIZE);
    std::memcpy(datagram.data() + size, part.iov_base, part.iov_len);
    size += part.iov_len;
  }
  return write(fd, datagram.data(), size);
}

}  // namespace
}  // namespace verbsd::shim

using namespace verbsd;
using shim::NetlinkSocket;

#pragma GCC visibility push(default)
extern "C" {

int socket(int domain, int type, int protocol) noexcept {
  if (domain == AF_NETLINK && protocol == NETLINK_RDMA) return NetlinkSocket::Open(type);
  return VERBSD_NEXT(socket)(domain, type, protocol);
}

int getsockname(int fd, sockaddr* address, socklen_t* size) noexcept {
  if (!NetlinkSocket::Is(fd)) return VERBSD_NEXT(getsockname)(fd, address, size);
  shim::GiveNetlinkAddress(getpid(), address, size);
  return 0;
}

ssize_t send(int fd, const void* data, size_t size, int flags) {
  return NetlinkSocket::Is(fd) ? write(fd, data, size) : shim::NextSend()(fd, data, size, flags);
}

ssize_t sendto(int fd, const void* data, size_t size, int flags, const sockaddr* to,
               socklen_t to_size) {
  if (NetlinkSocket::Is(fd)) return write(fd, data, size);
  return shim::NextSendto()(fd, data, size, flags, to, to_size);
}

ssize_t sendmsg(int fd, const msghdr* message, int flags) {
  if (!NetlinkSocket::Is(fd)) return shim::NextSendmsg()(fd, message, flags);
  return shim::WriteGathered(fd, {message->msg_iov, message->msg_iovlen});
}

ssize_t recvfrom(int fd, void* data, size_t size, int flags, sockaddr* from, socklen_t* from_size) {
  if (!NetlinkSocket::Is(fd)) return shim::NextRecvfrom()(fd, data, size, flags, from, from_size);
  shim::GiveNetlinkAddress(0, from, from_size);
  return recv(fd, data, size, flags);
}

ssize_t recvmsg(int fd, msghdr* message, int flags) {
  if (!NetlinkSocket::Is(fd)) return shim::NextRecvmsg()(fd, message, flags);
  socklen_t name_size = message->msg_namelen;
  const ssize_t result = shim::NextRecvmsg()(fd, message, flags);
  shim::GiveNetlinkAddress(0, message->msg_name, &name_size);
  message->msg_namelen = name_size;
  return result;
}

}  // extern "C"
#pragma GCC visibility pop
