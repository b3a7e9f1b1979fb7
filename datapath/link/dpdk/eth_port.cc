#include "datapath/link/dpdk/eth_port.h"

#include <rte_dev.h>
#include <rte_ethdev.h>

#include <stdexcept>

#include <absl/strings/str_cat.h>

#include "datapath/eal/host_checks.h"
#include "datapath/eal/memif.h"
#include "datapath/link/drop_in.h"

namespace verbsd::datapath {
namespace {

// A driver may add this to the MTU: the header, two VLAN tags and the frame check sequence.
constexpr uint32_t kFrameOverhead = RTE_ETHER_HDR_LEN + 2 * RTE_VLAN_HLEN + RTE_ETHER_CRC_LEN;

// Returns the port's id. Only a vdev needs probing, since the EAL has probed the PCI devices.
uint16_t Probe(const Dpdk& dpdk, const std::string& spec, const std::string& name) {
  const bool pci = IsPciAddress(name);
  if (IsMemif(spec)) {
    RemoveStaleMemifSocket(spec);
    rte_dev_probe(WithMemifDefaults(spec, dpdk.frame_room()).c_str());
  } else if (!pci) {
    rte_dev_probe(spec.c_str());
  }
  rte_dev_iterator iterator{};
  if (rte_eth_iterator_init(&iterator, name.c_str()) == 0) {
    if (const uint16_t id = rte_eth_iterator_next(&iterator); id != RTE_MAX_ETHPORTS) {
      rte_eth_iterator_cleanup(&iterator);
      return id;
    }
  }
  throw std::runtime_error(absl::StrCat(
      "DPDK cannot open the port ", name, Dpdk::TakeLoggedErrors(),
      ": install its driver (Debian: librte-net-*; the bundle takes no others), and check ",
      pci ? "that this user may lock memory (CAP_IPC_LOCK) and open the NIC in /dev/vfio, "
            "/dev/uio* or, for mlx4, mlx5 and mana, /dev/infiniband. "
            "With no IOMMU it also needs CAP_SYS_ADMIN"
          : "the string, which is a PCI address or a vdev such as net_memif0,role=server",
      NameDropIn("dpdk")));
}

rte_eth_dev_info InfoOf(uint16_t id) {
  rte_eth_dev_info info{};
  if (const int error = rte_eth_dev_info_get(id, &info)) {
    throw std::system_error(-error, std::generic_category(), "asking DPDK about a port");
  }
  return info;
}

uint64_t RssOf(const rte_eth_dev_info& info) {
  return info.flow_type_rss_offloads & (RTE_ETH_RSS_IP | RTE_ETH_RSS_UDP | RTE_ETH_RSS_TCP);
}

// mlx5 disables the interrupt by reading its event, and says EAGAIN if there is none.
bool TryDisableInterrupt(uint16_t id) {
  const int result = rte_eth_dev_rx_intr_disable(id, 0);
  return result == 0 || result == -EAGAIN;
}

}  // namespace

EthPort::EthPort(const Dpdk& dpdk, const std::string& spec, unsigned workers)
    : pool_(dpdk.pool()), name_(NameOfPort(spec)), id_(Probe(dpdk, spec, name_)) {
  const rte_eth_dev_info info = InfoOf(id_);
  if (RssOf(info) != 0 && workers <= std::min(info.max_rx_queues, info.max_tx_queues)) {
    queues_ = static_cast<uint16_t>(workers);
  }
  offloads_tcp_checksum_ = (info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_CKSUM) != 0;
  // memif reports Ethernet's usual limit, whatever its slots hold.
  const uint32_t longest = IsMemif(name_) ? UINT32_MAX : info.max_rx_pktlen;
  max_mtu_ = std::max(mtu_, std::min<uint32_t>(longest, dpdk.frame_room()) - kFrameOverhead);
  rte_ether_addr address{};
  rte_eth_macaddr_get(id_, &address);
  mac_ = std::bit_cast<wire::MacAddress>(address);

  // The only way to learn whether a driver has receive interrupts is to try them.
  has_interrupts_ = !IsMemif(name_);
  bool ready = has_interrupts_ && TryConfigure() && TryStart() &&
               rte_eth_dev_rx_intr_ctl_q_get_fd(id_, 0) >= 0 && TryDisableInterrupt(id_);
  if (!ready) {
    Stop();
    Dpdk::TakeLoggedErrors();
    has_interrupts_ = false;
    // A memif client starts only once it has a server.
    ready = TryConfigure() && (TryStart() || IsMemif(name_));
  }
  if (!ready) {
    const std::string why = Dpdk::TakeLoggedErrors();
    rte_eth_dev_close(id_);
    throw std::runtime_error(absl::StrCat("DPDK cannot start the port ", name_, why));
  }
}

EthPort::~EthPort() {
  Stop();
  rte_eth_dev_close(id_);
}

bool EthPort::TryConfigure() {
  const rte_eth_dev_info info = InfoOf(id_);
  rte_eth_conf configuration{};
  configuration.rxmode.mtu = mtu_;
  configuration.rxmode.offloads = info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_CHECKSUM;
  configuration.txmode.offloads = info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_CKSUM;
  configuration.intr_conf.rxq = has_interrupts_;
  if (queues_ > 1) {
    configuration.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
    configuration.rx_adv_conf.rss_conf.rss_hf = RssOf(info);
  }
  uint16_t receive_ring = Dpdk::kPortRingSize;
  uint16_t transmit_ring = Dpdk::kPortRingSize;
  bool ok = rte_eth_dev_configure(id_, queues_, queues_, &configuration) == 0 &&
            rte_eth_dev_adjust_nb_rx_tx_desc(id_, &receive_ring, &transmit_ring) == 0;
  for (uint16_t i = 0; ok && i < queues_; ++i) {
    ok = rte_eth_rx_queue_setup(id_, i, receive_ring, SOCKET_ID_ANY, nullptr, pool_) == 0 &&
         rte_eth_tx_queue_setup(id_, i, transmit_ring, SOCKET_ID_ANY, nullptr) == 0;
  }
  return ok;
}

bool EthPort::TryStart() {
  started_ = rte_eth_dev_start(id_) == 0;
  // The kernel's multicast groups, which neighbour discovery needs, are not copied to the NIC.
  if (started_ && rte_eth_allmulticast_enable(id_) != 0) rte_eth_promiscuous_enable(id_);
  return started_;
}

void EthPort::Stop() {
  if (std::exchange(started_, false)) rte_eth_dev_stop(id_);
}

bool EthPort::TryRestart() {
  Stop();
  return TryStart();
}

// Many drivers size their receive path when they start, so the port is set up afresh.
void EthPort::SetMtu(uint32_t mtu) {
  if ((mtu <= mtu_ && started_) || IsMemif(name_)) return;
  const uint32_t before = std::exchange(mtu_, std::max(mtu, mtu_));
  Stop();
  Dpdk::TakeLoggedErrors();
  rte_eth_dev_set_mtu(id_, static_cast<uint16_t>(mtu_));
  if (TryConfigure() && TryStart()) return;
  const std::string why = Dpdk::TakeLoggedErrors();
  mtu_ = before;
  if (TryConfigure()) TryStart();
  throw std::runtime_error(absl::StrCat("the port ", name_, " does not start with MTU ", mtu, why,
                                        ": lower the interface's with `ip link set`"));
}

void EthPort::SetMac(const wire::MacAddress& mac) {
  if (std::exchange(mac_, mac) == mac) return;
  auto address = std::bit_cast<rte_ether_addr>(mac);
  if (rte_eth_dev_default_mac_addr_set(id_, &address) != 0) rte_eth_promiscuous_enable(id_);
}

bool EthPort::HasCarrier() const {
  rte_eth_link link{};
  return started_ && rte_eth_link_get_nowait(id_, &link) == 0 && link.link_status != 0;
}

uint64_t EthPort::Overruns() const {
  rte_eth_stats statistics{};
  rte_eth_stats_get(id_, &statistics);
  return statistics.imissed;
}

std::string EthPort::Describe() const {
  return absl::StrCat("driver ", InfoOf(id_).driver_name, ", ", queues_,
                      queues_ == 1 ? " queue" : " queues",
                      has_interrupts_ ? ", receive interrupts" : ", polled",
                      offloads_tcp_checksum_ ? ", TCP checksum offload" : "");
}

}  // namespace verbsd::datapath
