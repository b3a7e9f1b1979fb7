#include "daemon/owned_ports.h"

#include <algorithm>

namespace verbsd::daemon {

datapath::Dpdk::Options DpdkOptions(const config::Settings& settings) {
  datapath::Dpdk::Options options{settings.workers, settings.packet_buffers};
  for (const config::DeviceSettings& device : settings.devices) {
    if (device.link != config::LinkKind::kDpdk) continue;
    if (std::ranges::count(options.ports, device.dpdk_port) == 0) {
      options.ports.push_back(device.dpdk_port);
    }
  }
  return options;
}

}  // namespace verbsd::daemon
