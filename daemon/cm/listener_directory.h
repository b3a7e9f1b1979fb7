#pragma once

#include <memory>

#include "daemon/net/port_mapper.h"

namespace verbsd::daemon {

class CmService;
class Device;

// Runs the port mapper, and tells it about the iWARP listeners. Those on TCP keep it alive, so that
// at other times iwpmd can start and take the port.
class ListenerDirectory final : private PortMapper::Host {
 public:
  // Returns the process's one directory, or null if it cannot have the port.
  static std::shared_ptr<ListenerDirectory> Share(CmService& service);
  explicit ListenerDirectory(CmService& service);

 private:
  bool OnRequest(const SocketAddress& wanted) override;
  void OnMalformed() override;
  Device* FirstIwarpDevice() const;

  CmService& service_;
  PortMapper mapper_;
};

}  // namespace verbsd::daemon
