#pragma once

#include <array>
#include <memory>

#include "daemon/cm/stream_source.h"
#include "daemon/control/event_loop.h"

namespace verbsd::daemon {

class KernelTcp final : public StreamSource {
 public:
  explicit KernelTcp(EventLoop& loop) : loop_(loop) {}

  std::unique_ptr<Listener> Listen(const Binding& binding, const Tuning& tuning,
                                   std::function<void(Incoming)> on_incoming) override;
  std::unique_ptr<datapath::Stream> Connect(const SocketAddress& from, const SocketAddress& to,
                                            const Tuning& tuning) override;

 private:
  EventLoop& loop_;
};

// Whether a socket of this host has the port, which a listener then cannot.
bool IsTcpPortTaken(const SocketAddress& address);

// The two ends of a stream that never leaves the daemon, and so takes no port.
std::array<std::unique_ptr<datapath::Stream>, 2> MakeLocalStreams();

}  // namespace verbsd::daemon
