#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>

#include "config/settings.h"
#include "daemon/control/event_loop.h"
#include "datapath/eal/memif.h"
#include "datapath/link/dpdk/dpdk_link.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

datapath::Dpdk::Options DpdkOptions(const config::Settings& settings);

// The ports that DPDK owns. Each is opened before its devices, since it makes their interface. The
// control thread reads their TAPs, and looks at their carriers a few times a second.
class OwnedPorts {
 public:
  OwnedPorts(EventLoop& loop, const datapath::Dpdk& dpdk, const datapath::Worker::Team& workers,
             const config::Settings& settings);
  OwnedPorts(const OwnedPorts&) = delete;
  OwnedPorts& operator=(const OwnedPorts&) = delete;

  // Null unless the device is the one whose ports poll such a link.
  datapath::Link* LinkFor(const config::DeviceSettings& device) const;

 private:
  struct Entry {
    config::DeviceSettings poller;
    std::unique_ptr<datapath::DpdkLink> link;
    std::optional<EventLoop::Watch> tap_watch;
    Time restart_at{};
    bool tap_lost = false;
  };

  void ReadTap(Entry& entry);
  void OnTick();
  bool TendMemifs();

  EventLoop& loop_;
  const datapath::Worker::Team& workers_;
  std::list<Entry> entries_;
  std::optional<datapath::InterruptGate> gate_;  // Must open before the ports close.
  UniqueFd timer_;
  std::optional<EventLoop::Watch> timer_watch_;
};

}  // namespace verbsd::daemon
