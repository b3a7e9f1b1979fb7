#pragma once

#include <cstdint>
#include <string>

#include "datapath/eal/dpdk.h"
#include "protocol/wire/ethernet.h"

namespace verbsd::datapath {

// An Ethernet device that DPDK owns, with RSS, checksum offloads and interrupts if it has them.
// Once workers poll it, they must be paused for any call that stops or starts it.
class EthPort {
 public:
  // `spec` is a PCI address or a vdev string. Throws, with the remedy, if it cannot be used.
  EthPort(const Dpdk& dpdk, const std::string& spec, unsigned workers);
  EthPort(EthPort&&) = delete;
  ~EthPort();

  uint16_t id() const { return id_; }
  const std::string& name() const { return name_; }
  // There is a queue for each worker if RSS can spread flows over that many, and otherwise one.
  uint16_t queues() const { return queues_; }
  // Workers may use the queues only while this is true.
  bool is_ready() const { return started_ && !suspended_; }
  bool offloads_tcp_checksum() const { return offloads_tcp_checksum_; }
  bool has_interrupts() const { return has_interrupts_; }
  uint32_t max_mtu() const { return max_mtu_; }
  const wire::MacAddress& mac() const { return mac_; }
  std::string Describe() const;

  bool HasCarrier() const;
  // Returns how many frames have found a receive ring full since the port was opened.
  uint64_t Overruns() const;

  void SetSuspended(bool suspended) { suspended_ = suspended; }
  bool TryRestart();
  void SetMtu(uint32_t mtu);
  void SetMac(const wire::MacAddress& mac);

 private:
  bool TryConfigure();
  bool TryStart();
  void Stop();

  rte_mempool* pool_;
  std::string name_;
  uint16_t id_;
  uint16_t queues_ = 1;
  bool started_ = false;
  bool suspended_ = false;
  bool offloads_tcp_checksum_ = false;
  bool has_interrupts_ = true;
  uint32_t mtu_ = 1500;
  uint32_t max_mtu_ = 0;
  wire::MacAddress mac_{};
};

}  // namespace verbsd::datapath
