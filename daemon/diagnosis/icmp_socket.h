#pragma once

#include <functional>

#include "daemon/diagnosis/path_facts.h"
#include "daemon/net/socket_address.h"
#include "datapath/os/event_loop.h"
#include "protocol/bytes.h"

namespace verbsd::daemon {

// Sends UDP datagrams that may not be fragmented to one host, and reports the ICMP errors that
// they provoke, as tracepath does. It needs no privilege.
class IcmpSocket {
 public:
  struct Notice {
    uint16_t port;  // The datagram's destination.
    PortReply reply;
    bool is_from_peer;
    Bytes quoted;  // As much of the start of its payload as has come back.
  };

  // With an `interface` of zero, the route may use any. The handler must not destroy this object.
  IcmpSocket(EventLoop& loop, const SocketAddress& source, const SocketAddress& peer, int interface,
             std::function<void(const Notice&)> handler);

  size_t header_size() const { return peer_.ip.is_v4() ? 28 : 48; }
  void Send(uint16_t port, Bytes payload);

 private:
  void ReadErrors();

  const SocketAddress peer_;
  const std::function<void(const Notice&)> handler_;
  UniqueFd socket_;
  EventLoop::Watch watch_;
};

}  // namespace verbsd::daemon
