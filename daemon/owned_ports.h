#pragma once

#include "config/settings.h"
#include "daemon/event_loop.h"
#include "datapath/worker.h"

namespace verbsd::daemon {

datapath::Dpdk::Options DpdkOptions(const config::Settings& settings);

// The ports that DPDK owns. Each is opened before its devices, since it makes their interface.
class OwnedPorts {
 public:
  OwnedPorts(EventLoop&, const datapath::Dpdk&, const datapath::Worker::Team&,
             const config::Settings&) {}
};

}  // namespace verbsd::daemon
