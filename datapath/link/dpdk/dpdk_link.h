#pragma once

#include <memory>
#include <string>
#include <vector>

#include "datapath/link/dpdk/eth_port.h"
#include "datapath/link/dpdk/tap_netdev.h"
#include "datapath/link/link.h"
#include "datapath/link/relay.h"

namespace verbsd::datapath {

// A link on a port that DPDK owns. Frames that are not for the datapath pass to and from the kernel
// through a TAP, so the kernel still does ARP, neighbour discovery and ICMP, and routes.
class DpdkLink final : public Link {
 public:
  // `port` is a PCI address or a vdev string, and `netdev` the name of its TAP.
  DpdkLink(const Dpdk& dpdk, const std::string& port, const std::string& netdev, unsigned workers);

  LinkQueue& queue(size_t worker) override { return *queues_[worker]; }
  void ApplyNetdevState(const Netdev& netdev) override;

  // Only the control thread calls the rest.

  EthPort& port() { return port_; }
  int tap_fd() const { return netdev_.fd(); }
  // Has a worker transmit a burst of what the kernel has to send.
  void ReadTap();
  // Copies the port's carrier state to the TAP.
  void MirrorCarrier() { netdev_.SetCarrier(port_.is_ready() && port_.HasCarrier()); }

 private:
  class Queue;

  rte_mempool* pool_;
  EthPort port_;
  TapNetdev netdev_;
  Relay relay_;
  std::vector<std::unique_ptr<LinkQueue>> queues_;
};

}  // namespace verbsd::datapath
