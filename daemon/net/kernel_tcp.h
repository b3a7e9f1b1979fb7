#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "daemon/net/socket_address.h"
#include "datapath/os/event_loop.h"
#include "datapath/stream/stream.h"

// iWARP's streams on the kernel's TCP.
namespace verbsd::daemon {

struct TcpOptions {
  uint8_t traffic_class = 0;
  Duration timeout{};  // A stream breaks after this much silence from its peer.
};

// A connection that a listener has accepted.
struct IncomingStream {
  using Handler = std::function<void(IncomingStream)>;

  std::unique_ptr<datapath::Stream> stream;
  SocketAddress local;
  SocketAddress peer;
};

// A listener waits this long when the daemon has no descriptor for another connection.
inline constexpr Duration kAcceptRetry = std::chrono::milliseconds(100);

class KernelTcpListener {
 public:
  // With `v6_only`, an IPv6 wildcard address does not accept IPv4 connections.
  KernelTcpListener(EventLoop& loop, const SocketAddress& address, bool v6_only,
                    const TcpOptions& options, IncomingStream::Handler handler);

 private:
  void Resume();
  void Accept();

  EventLoop& loop_;
  UniqueFd socket_;
  IncomingStream::Handler handler_;
  std::optional<EventLoop::Watch> watch_;
  EventLoop::Timeout retry_{loop_, kNever, [this] { Resume(); }};
};

// Takes another port if that of `from` is in use.
std::unique_ptr<datapath::Stream> ConnectKernelTcp(const SocketAddress& from,
                                                   const SocketAddress& to,
                                                   const TcpOptions& options);

// Returns whether a socket of this host has the port, so that a listener could not.
bool IsTcpPortTaken(const SocketAddress& address);

// Returns net.ipv6.bindv6only, with which an IPv6 wildcard address does not cover IPv4.
bool IsV6OnlyByDefault();

// Returns the two ends of a stream that never leaves the daemon, and so takes no port.
std::array<std::unique_ptr<datapath::Stream>, 2> MakeLocalStreams();

}  // namespace verbsd::daemon
