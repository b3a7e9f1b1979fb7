#pragma once

#include <map>
#include <memory>
#include <optional>

#include "daemon/cm/stream_source.h"
#include "daemon/control/event_loop.h"
#include "daemon/device/device.h"
#include "datapath/stream/tcp_team.h"

namespace verbsd::daemon {

// Our own TCP for the devices on ports that DPDK owns, in front of the kernel's for all the rest.
// The kernel still gives out every port number, so its connections and ours never meet.
class OwnedPortTcp final : public StreamSource {
 public:
  OwnedPortTcp(EventLoop& loop, const Devices& devices, StreamSource& kernel)
      : loop_(loop), devices_(devices), kernel_(kernel) {}

  std::unique_ptr<Listener> Listen(const Binding& binding, const Tuning& tuning,
                                   std::function<void(Incoming)> on_incoming) override;
  std::unique_ptr<datapath::Stream> Connect(const SocketAddress& from, const SocketAddress& to,
                                            const Tuning& tuning) override;

 private:
  struct Entry {
    std::unique_ptr<datapath::TcpTeam> team;
    std::optional<EventLoop::Watch> ended;
  };

  datapath::TcpTeam& TeamOf(const Device& device);

  EventLoop& loop_;
  const Devices& devices_;
  StreamSource& kernel_;
  std::map<uint16_t, Entry> teams_;  // By the number of the device that polls the port.
};

}  // namespace verbsd::daemon
