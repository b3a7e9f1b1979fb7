#pragma once

#include <list>
#include <memory>
#include <optional>
#include <string>

#include "config/settings.h"
#include "datapath/eal/memif.h"
#include "datapath/link/dpdk/dpdk_link.h"
#include "datapath/os/event_loop.h"
#include "datapath/worker/worker.h"

namespace verbsd::daemon {

datapath::Dpdk::Options DpdkOptions(const config::Settings& settings);

// The ports that DPDK owns. Each is opened before its devices, since it creates their TAP netdev.
// The control thread reads the TAPs, and polls each port's carrier a few times a second.
class OwnedPorts {
 public:
  OwnedPorts(EventLoop& loop, const datapath::Dpdk& dpdk, datapath::Workers& workers,
             const config::Settings& settings);
  ~OwnedPorts();

  // Returns the port whose TAP has that name.
  datapath::Link& LinkOf(const std::string& netdev) const;

 private:
  struct Entry {
    std::string netdev;
    std::string port;
    std::unique_ptr<datapath::DpdkLink> link;
    std::optional<EventLoop::Watch> tap_watch;
    Time restart_at{};
    bool tap_lost = false;

    bool is_memif() const { return datapath::IsMemif(port); }
  };

  void ReadTap(Entry& entry);
  void OnTick();
  bool PollMemifs();

  EventLoop& loop_;
  datapath::Workers& workers_;
  std::list<Entry> entries_;
  std::optional<datapath::InterruptGate> gate_;  // Must be destroyed, and so opened, first.
  EventLoop::Timeout tick_{loop_, kNever, [this] { OnTick(); }};
};

}  // namespace verbsd::daemon
