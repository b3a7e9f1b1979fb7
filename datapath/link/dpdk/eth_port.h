#pragma once

#include <cstdint>
#include <string>

#include "datapath/eal/dpdk.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

// An Ethernet device that DPDK owns, set up with whatever it has that we can use. Once workers
// poll it, whatever stops or starts it needs them paused.
class EthPort {
 public:
  // `spec` is a PCI address or a vdev string. Throws, with the remedy, if it cannot be used.
  EthPort(const Dpdk& dpdk, const std::string& spec, unsigned workers);
  EthPort(const EthPort&) = delete;
  EthPort& operator=(const EthPort&) = delete;
  ~EthPort();

  uint16_t id() const { return id_; }
  const std::string& name() const { return name_; }
  // One for each worker if the NIC can spread flows over that many, and otherwise one.
  uint16_t queues() const { return queues_; }
  // Whether workers may use its queues.
  bool is_ready() const { return started_ && !suspended_; }
  bool offloads_tcp_checksum() const { return sums_tcp_; }
  bool has_interrupts() const { return has_interrupts_; }
  uint32_t max_mtu() const { return max_mtu_; }
  const wire::MacAddress& mac() const { return mac_; }
  std::string Describe() const;

  bool HasCarrier() const;
  // Frames that found a receive ring full, since it was opened.
  uint64_t Overruns() const;

  void SetSuspended(bool suspended) { suspended_ = suspended; }
  // False if it will not start.
  bool Restart();
  void SetMtu(uint32_t mtu);
  void SetMac(const wire::MacAddress& mac);

 private:
  bool Configure();
  bool Start();
  void Stop();

  rte_mempool* pool_;
  std::string name_;
  uint16_t id_;
  uint16_t queues_ = 1;
  bool started_ = false;
  bool suspended_ = false;
  bool sums_tcp_ = false;
  bool has_interrupts_ = true;
  uint32_t mtu_ = 1500;
  uint32_t max_mtu_ = 0;
  wire::MacAddress mac_{};
};

}  // namespace verbsd::datapath
