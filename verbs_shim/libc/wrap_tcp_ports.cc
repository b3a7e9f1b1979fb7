#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>
#include <sys/socket.h>

#include "verbs_shim/abi/tcp_port.h"
#include "verbs_shim/core/files.h"
#include "verbs_shim/verbs/netlink_socket.h"

// On a RoCE host, the RDMA CM's ports have nothing to do with TCP's, and programs such as UCX
// listen on one number with both. Here a wildcard listener also holds the TCP port, for iWARP. So
// these wrappers ask the process's own listeners for a port that they find in use, and try again.
namespace verbsd::shim {
namespace {

int OptionOf(int fd, int level, int name) {
  int value = 0;
  socklen_t size = sizeof value;
  return getsockopt(fd, level, name, &value, &size) == 0 ? value : 0;
}

// Returns whether the command succeeded on any channel.
bool TellChannels(uint32_t code, const abi::TcpPort& port) {
  const struct {
    rdma_ucm_cmd_hdr header;
    abi::TcpPort body;
  } command{{.cmd = code, .in = sizeof port}, port};
  bool any = false;
  files.ForEach([&](size_t fd, const File*) {
    const FileRef file(static_cast<int>(fd));
    if (!file || file->kind() != File::Kind::kCmChannel) return;
    any |= file->Write(static_cast<int>(fd), BytesOf(command)) == 0;
  });
  return any;
}

// `attempt` has just failed with EADDRINUSE.
int RetryWithPort(int fd, const sockaddr_in6& address, auto attempt) {
  const int protocol = OptionOf(fd, SOL_SOCKET, SO_PROTOCOL);
  const bool is_ip = address.sin6_family == AF_INET || address.sin6_family == AF_INET6;
  if (!is_ip || (protocol != IPPROTO_TCP && protocol != IPPROTO_MPTCP)) return FailWith(EADDRINUSE);
  const Uninterrupted uninterrupted;
  const abi::TcpPort port{address, OptionOf(fd, IPPROTO_IPV6, IPV6_V6ONLY) != 0};
  if (!TellChannels(abi::kYieldTcpPort, port)) return FailWith(EADDRINUSE);
  if (attempt() == 0) return 0;
  const int error = errno;
  TellChannels(abi::kRetakeTcpPort, port);
  return FailWith(error);
}

}  // namespace
}  // namespace verbsd::shim

using namespace verbsd;

#pragma GCC visibility push(default)
extern "C" {

int bind(int fd, const sockaddr* address, socklen_t size) noexcept {
  if (shim::NetlinkSocket::Is(fd)) return shim::NetlinkSocket::Bind(address, size);
  const auto attempt = [&] { return VERBSD_NEXT(bind)(fd, address, size); };
  const int result = attempt();
  if (result == 0 || errno != EADDRINUSE) return result;
  const std::span bytes(reinterpret_cast<const uint8_t*>(address), size);
  return shim::RetryWithPort(fd, shim::Load<sockaddr_in6>(bytes), attempt);
}

// With SO_REUSEADDR, a socket that is bound before rdma_listen meets the conflict only here.
int listen(int fd, int backlog) noexcept {
  const auto attempt = [&] { return VERBSD_NEXT(listen)(fd, backlog); };
  const int result = attempt();
  if (result == 0 || errno != EADDRINUSE) return result;
  sockaddr_in6 address{};
  socklen_t size = sizeof address;
  getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size);
  return shim::RetryWithPort(fd, address, attempt);
}

}  // extern "C"
#pragma GCC visibility pop
