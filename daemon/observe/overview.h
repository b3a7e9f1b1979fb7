#pragma once

#include <cstdint>
#include <ctime>

#include "config/settings.h"
#include "daemon/control/session.h"
#include "daemon/device/device.h"

namespace verbsd::daemon {

// The daemon at one moment, as verbsctl and Prometheus are told of it. Anyone may know all this,
// but for what other users hold.
struct Overview {
  const config::Settings& settings;
  const std::vector<config::DeviceSettings>& awaited;
  const Devices& devices;
  datapath::Workers& workers;
  const Quotas& quotas;
  Census census;
  uint64_t bad_requests;
  std::time_t started;
  bool last_reload_succeeded;
};

}  // namespace verbsd::daemon
