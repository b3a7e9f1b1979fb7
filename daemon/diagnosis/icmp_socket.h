#pragma once

#include <functional>

#include "daemon/diagnosis/path_facts.h"
#include "daemon/net/socket_address.h"
#include "datapath/os/event_loop.h"
#include "protocol/bytes.h"

namespace verbsd::daemon {

// An ICMP error that a socket has received.
struct IcmpError {
  uint16_t port;  // The destination of the packet that provoked it.
  PortReply reply;
  wire::IpAddress sender;
  std::optional<uint32_t> first_word;  // The start of that packet's payload, if it is quoted.
};

// Has the kernel queue the socket's ICMP errors for TakeIcmpError. Returns false on failure.
bool QueueIcmpErrors(const UniqueFd& socket, const wire::IpAddress& peer);
std::optional<IcmpError> TakeIcmpError(const UniqueFd& socket);

// Sends UDP datagrams that may not be fragmented to one host, and reports the ICMP errors that
// they provoke, as tracepath does. It needs no privilege.
class IcmpSocket {
 public:
  // With an `interface` of zero, the route may use any. The handler must not destroy this object.
  IcmpSocket(EventLoop& loop, const SocketAddress& source, const SocketAddress& peer, int interface,
             std::function<void(const IcmpError&)> handler);

  size_t header_size() const { return peer_.ip.is_v4() ? 28 : 48; }
  void Send(uint16_t port, Bytes payload);

 private:
  void ReadErrors();

  const SocketAddress peer_;
  const std::function<void(const IcmpError&)> handler_;
  UniqueFd socket_;
  EventLoop::Watch watch_;
};

}  // namespace verbsd::daemon
