#pragma once

#include <functional>
#include <optional>

#include "daemon/net/socket_address.h"
#include "datapath/os/event_loop.h"
#include "protocol/wire/port_mapping.h"

// Both ends of the iWARP port mapper's protocol, over the kernel's UDP.
namespace verbsd::daemon {

// Answers other hosts, whose kernels wait 10 s for an answer before they connect. Our listeners are
// never moved, so an Accept names the port that was asked for.
class PortMapper {
 public:
  class Host {
   public:
    virtual ~Host() = default;
    // Returns whether an iWARP listener has the address.
    virtual bool OnRequest(const SocketAddress& wanted) = 0;
    virtual void OnMalformed() = 0;
  };

  // Throws EADDRINUSE if another mapper has the port.
  PortMapper(EventLoop& loop, Host& host);

 private:
  void Answer();

  Host& host_;
  UniqueFd socket_;
  EventLoop::Watch watch_;
};

// Asks another host which TCP port its listener has, until that answers or this is destroyed.
class PortQuery {
 public:
  struct Answer {
    bool has_mapper;
    uint16_t port;  // This is the port that was asked for, unless the mapper names another.
  };

  // `on_answer` must destroy this object. Throws if the request cannot be sent.
  PortQuery(EventLoop& loop, const SocketAddress& from, const SocketAddress& to,
            std::function<void(Answer)> on_answer);

 private:
  bool SendRequest();
  void Receive();

  const SocketAddress mapper_;
  const wire::PortMapping request_;
  uint64_t requests_sent_ = 0;
  std::function<void(Answer)> on_answer_;
  UniqueFd socket_;
  EventLoop::Watch watch_;
  EventLoop::Timeout retry_;
};

}  // namespace verbsd::daemon
