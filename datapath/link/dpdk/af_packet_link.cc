#include <linux/filter.h>
#include <linux/if_packet.h>
#include <linux/seccomp.h>
#include <linux/sockios.h>
#include <netinet/in.h>
#include <rte_bus_vdev.h>
#include <rte_ethdev.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <filesystem>
#include <future>
#include <numeric>
#include <stdexcept>
#include <vector>

#include <absl/strings/str_cat.h>

#include "datapath/link/drop_in.h"
#include "datapath/link/ethernet_queue.h"
#include "datapath/os/posix.h"
#include "protocol/wire/ethernet.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::datapath {
namespace {

// The driver requires a block's size to be a multiple of the frame's, and the kernel of a page's.
struct RingGeometry {
  unsigned frame_size, block_size, frames;
};
constexpr RingGeometry kSmallFrames{2048, 65536, 1024};

RingGeometry JumboFrames() {
  const unsigned least = std::lcm(Dpdk::kFrameRoom, getpagesize());
  return {Dpdk::kFrameRoom, std::max(65536 / least, 1U) * least, 768};
}

// When a port starts, the driver turns the interface's promiscuous mode off, which is not ours to
// do and fails without CAP_NET_ADMIN. DPDK has no option against that, but tolerates ENOTSUP. So
// the port is started from a temporary thread, whose seccomp filter fails SIOCSIFFLAGS that way.
int StartWithoutChangingFlags(uint16_t port) {
  const auto start = [port] {
    constexpr uint32_t kRequest =
        offsetof(seccomp_data, args[1]) + (std::endian::native == std::endian::big ? 4 : 0);
    auto code = std::to_array<sock_filter>({
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, kRequest),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SIOCSIFFLAGS, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOTSUP),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    });
    const sock_fprog filter{code.size(), code.data()};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
    return rte_eth_dev_start(port);
  };
  return std::async(std::launch::async, start).get();
}

// A burst this long may have filled the socket's buffer or the device's queue.
constexpr size_t kLongBurst = 16;

// The driver's sockets receive every frame. The filter keeps untagged RoCEv2 for this host.
void AttachFilter(int socket) {
  constexpr auto kLoadByte = BPF_LD | BPF_B | BPF_ABS;
  constexpr auto kLoadHalf = BPF_LD | BPF_H | BPF_ABS;
  constexpr auto kLoadWord = BPF_LD | BPF_W | BPF_ABS;
  constexpr auto kIfEqual = BPF_JMP | BPF_JEQ | BPF_K;
  constexpr uint32_t kIp = sizeof(wire::EthernetHeader);
  const auto ancillary = [](int field) { return static_cast<uint32_t>(SKF_AD_OFF + field); };
  // A jump counts the instructions to skip if true, then if false. The last one drops.
  std::array<sock_filter, 20> program{{
      {kLoadWord, 0, 0, ancillary(SKF_AD_PKTTYPE)},
      {BPF_JMP | BPF_JGT | BPF_K, 17, 0, PACKET_MULTICAST},
      {kLoadWord, 0, 0, ancillary(SKF_AD_VLAN_TAG_PRESENT)},
      {kIfEqual, 2, 0, 0},
      {kLoadWord, 0, 0, ancillary(SKF_AD_VLAN_TAG)},
      {BPF_JMP | BPF_JSET | BPF_K, 13, 0, 0xfff},  // VLAN 0 carries only a priority.
      {kLoadHalf, 0, 0, offsetof(wire::EthernetHeader, ether_type)},
      {kIfEqual, 0, 4, wire::EthernetHeader::kIpv4},
      {kLoadByte, 0, 0, kIp + offsetof(wire::Ipv4Header, protocol)},
      {kIfEqual, 0, 9, IPPROTO_UDP},
      {BPF_LDX | BPF_B | BPF_MSH, 0, 0, kIp},
      {BPF_JMP | BPF_JA, 0, 0, 4},
      {kIfEqual, 0, 6, wire::EthernetHeader::kIpv6},
      {kLoadByte, 0, 0, kIp + offsetof(wire::Ipv6Header, next_header)},
      {kIfEqual, 0, 4, IPPROTO_UDP},
      {BPF_LDX | BPF_IMM, 0, 0, sizeof(wire::Ipv6Header)},
      {BPF_LD | BPF_H | BPF_IND, 0, 0, kIp + offsetof(wire::UdpHeader, destination_port)},
      {kIfEqual, 0, 1, wire::kRocePort},
      {BPF_RET | BPF_K, 0, 0, 0xffff},
      {BPF_RET | BPF_K, 0, 0, 0},
  }};
  const sock_fprog filter{program.size(), program.data()};
  CheckCall(setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter),
            "attaching the packet filter");
}

// Returns the process's AF_PACKET sockets in ascending order, in which the driver opens its queues.
std::vector<int> PacketSockets() {
  std::vector<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    int domain = 0;
    socklen_t size = sizeof domain;
    if (getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) == 0 && domain == AF_PACKET) {
      sockets.push_back(fd);
    }
  }
  std::ranges::sort(sockets);
  return sockets;
}

class PacketQueue final : public EthernetQueue {
 public:
  PacketQueue(uint16_t port, uint16_t index, int socket)
      : port_(port), index_(index), socket_(socket) {
    AttachFilter(socket);
    SetBufferSize(socket, SO_SNDBUF, 4 << 20);
    // Frames that arrived before the filter was attached may not be ours.
    for (rte_mbuf* frame = nullptr; rte_eth_rx_burst(port_, index_, &frame, 1) != 0;) {
      rte_pktmbuf_free(frame);
    }
  }

  bool Receive() override {
    std::array<rte_mbuf*, kBurst> frames;
    const size_t count = rte_eth_rx_burst(port_, index_, frames.data(), kBurst);
    if (count != 0) Deliver(std::span(frames).first(count));
    return count != 0;
  }

  void Transmit(std::span<rte_mbuf*> frames) override {
    // The driver does not report that the kernel cut its sendto() short, but errno does.
    errno = 0;
    const size_t taken =
        rte_eth_tx_burst(port_, index_, frames.data(), static_cast<uint16_t>(frames.size()));
    backlogged_ = errno != 0 || frames.size() >= kLongBurst;
    Discard(frames.subspan(taken));
  }

  bool TryFinishTransmit() override {
    if (!backlogged_) return true;
    const ssize_t sent = send(socket_, nullptr, 0, MSG_DONTWAIT);
    backlogged_ = sent > 0 || (sent < 0 && (errno == EAGAIN || errno == ENOBUFS));
    return !backlogged_;
  }

  std::vector<int> wake_fds() const override { return {socket_}; }

  uint64_t TakeOverruns() override {
    tpacket_stats statistics{};
    socklen_t size = sizeof statistics;
    getsockopt(socket_, SOL_PACKET, PACKET_STATISTICS, &statistics, &size);
    return statistics.tp_drops;
  }

 private:
  uint16_t port_;
  uint16_t index_;
  int socket_;
  bool backlogged_ = false;
};

// Owns a DPDK virtual device (vdev).
class VirtualDevice {
 public:
  VirtualDevice(std::string name, const std::string& arguments) : name_(std::move(name)) {
    if (rte_vdev_init(name_.c_str(), arguments.c_str()) != 0 ||
        rte_eth_dev_get_port_by_name(name_.c_str(), &port_) != 0) {
      throw std::runtime_error(
          "DPDK cannot open its af_packet driver: install librte-net-af-packet, and allow 8 MiB of "
          "locked memory for each worker and interface (ulimit -l, or CAP_IPC_LOCK)");
    }
  }
  VirtualDevice(VirtualDevice&&) = delete;
  ~VirtualDevice() {
    rte_eth_dev_stop(port_);
    rte_vdev_uninit(name_.c_str());
  }

  uint16_t port() const { return port_; }

 private:
  std::string name_;
  uint16_t port_ = 0;
};

class AfPacketLink final : public Link {
 public:
  AfPacketLink(const Dpdk& dpdk, const std::string& netdev, RingGeometry geometry, uint16_t queues)
      : earlier_sockets_(PacketSockets()),
        device_(absl::StrCat("net_af_packet_", netdev),
                absl::StrCat("iface=", netdev, ",qpairs=", queues, ",framesz=", geometry.frame_size,
                             ",blocksz=", geometry.block_size, ",framecnt=", geometry.frames)) {
    // The driver has no receive interrupt, so to sleep we need its sockets.
    std::vector<int> sockets;
    std::ranges::set_difference(PacketSockets(), earlier_sockets_, std::back_inserter(sockets));

    const uint16_t port = device_.port();
    const rte_eth_conf configuration{.rxmode = {.offloads = RTE_ETH_RX_OFFLOAD_VLAN_STRIP}};
    const auto require = [](bool ok) {
      if (!ok) throw std::runtime_error("DPDK cannot start the port");
    };
    require(sockets.size() == queues);
    require(rte_eth_dev_configure(port, queues, queues, &configuration) == 0);
    for (uint16_t i = 0; i < queues; ++i) {
      require(rte_eth_rx_queue_setup(port, i, 0, SOCKET_ID_ANY, nullptr, dpdk.pool()) == 0);
      require(rte_eth_tx_queue_setup(port, i, 0, SOCKET_ID_ANY, nullptr) == 0);
    }
    require(StartWithoutChangingFlags(port) == 0);
    for (uint16_t i = 0; i < queues; ++i) queues_.emplace_back(port, i, sockets[i]);
  }

  LinkQueue& queue(size_t worker) override { return queues_[worker]; }

 private:
  std::vector<int> earlier_sockets_;
  VirtualDevice device_;
  std::deque<PacketQueue> queues_;
};

}  // namespace

std::unique_ptr<Link> OpenAfPacketLink(const Dpdk& dpdk, const std::string& netdev, uint32_t mtu,
                                       unsigned workers) {
  if (!UniqueFd(socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0))) {
    throw std::runtime_error(
        "link af_packet needs root or CAP_NET_RAW (link socket needs neither)" +
        NameDropIn("af_packet"));
  }
  return std::make_unique<AfPacketLink>(dpdk, netdev, mtu <= 1024 ? kSmallFrames : JumboFrames(),
                                        static_cast<uint16_t>(workers));
}

}  // namespace verbsd::datapath
