#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "daemon/cm/port_space.h"
#include "daemon/net/socket_address.h"
#include "datapath/stream/stream.h"
#include "protocol/time.h"

namespace verbsd::daemon {

// Where an iWARP device's TCP connections come from. Its calls refuse by exception.
class StreamSource {
 public:
  struct Tuning {
    uint8_t traffic_class = 0;
    Duration timeout{};  // After this much silence from its peer, a stream breaks.
  };

  struct Incoming {
    std::unique_ptr<datapath::Stream> stream;
    SocketAddress local;
    SocketAddress peer;
  };

  // Listens for as long as it lives.
  class Listener {
   public:
    virtual ~Listener() = default;
  };

  virtual ~StreamSource() = default;

  virtual std::unique_ptr<Listener> Listen(const Binding& binding, const Tuning& tuning,
                                           std::function<void(Incoming)> on_incoming) = 0;
  // Takes another port if that of `from` is in use.
  virtual std::unique_ptr<datapath::Stream> Connect(const SocketAddress& from,
                                                    const SocketAddress& to,
                                                    const Tuning& tuning) = 0;
};

}  // namespace verbsd::daemon
