// This library is preloaded into a daemon, and gives DPDK's af_packet driver two habits of real
// NICs' drivers. As mlx5 does, it disables a receive interrupt by reading an event, and says EAGAIN
// if there is none. As ena can, it advertises TCP checksum offload, and refuses it in tx_prepare.

#include <rte_ethdev.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "tests/harness/interpose.h"

namespace {

// A timer stands in for the NIC's interrupt.
const int interrupt = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK | TFD_CLOEXEC);

}  // namespace

int rte_eth_dev_rx_intr_ctl_q_get_fd(uint16_t /*port_id*/, uint16_t /*queue_id*/) {
  return interrupt;
}

int rte_eth_dev_rx_intr_enable(uint16_t /*port_id*/, uint16_t /*queue_id*/) {
  const itimerspec soon{.it_value = {.tv_nsec = 1'000'000}};
  return timerfd_settime(interrupt, 0, &soon, nullptr);
}

int rte_eth_dev_rx_intr_disable(uint16_t /*port_id*/, uint16_t /*queue_id*/) {
  uint64_t events = 0;
  return read(interrupt, &events, sizeof events) > 0 ? 0 : -EAGAIN;
}

int rte_eth_dev_info_get(uint16_t port_id, rte_eth_dev_info* dev_info) {
  const int result = Next(rte_eth_dev_info_get, "rte_eth_dev_info_get")(port_id, dev_info);
  dev_info->tx_offload_capa |= RTE_ETH_TX_OFFLOAD_TCP_CKSUM;
  return result;
}

int rte_eth_dev_configure(uint16_t port_id, uint16_t nb_rx_queue, uint16_t nb_tx_queue,
                          const rte_eth_conf* eth_conf) {
  rte_eth_conf plain = *eth_conf;
  plain.txmode.offloads = 0;
  return Next(rte_eth_dev_configure, "rte_eth_dev_configure")(port_id, nb_rx_queue, nb_tx_queue,
                                                              &plain);
}

int rte_eth_dev_start(uint16_t port_id) {
  const int result = Next(rte_eth_dev_start, "rte_eth_dev_start")(port_id);
  rte_eth_fp_ops[port_id].tx_pkt_prepare = [](void*, rte_mbuf**, uint16_t) { return uint16_t{0}; };
  return result;
}
