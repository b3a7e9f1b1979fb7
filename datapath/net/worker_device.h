#pragma once

#include <cstdint>

#include "datapath/net/worker_interface.h"
#include "protocol/counters.h"

namespace verbsd::datapath {

// Names a device for as long as it exists. Ids may have gaps, so nothing is indexed by one.
using DeviceId = uint16_t;

// What one thread has counted for one device. The control thread reads it with no pause.
struct alignas(64) Counters {
  PortCounters port;
  DeviceCounters device;
};

// What the datapath's objects on one worker know of their device.
struct WorkerDevice {
  DeviceId id;
  WorkerInterface& interface;
  Counters& counters;
};

}  // namespace verbsd::datapath
