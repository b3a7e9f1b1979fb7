#include "datapath/link/dpdk/dpdk_link.h"

#include <rte_ethdev.h>
#include <rte_ip.h>
#include <rte_tcp.h>
#include <sys/epoll.h>

#include <stdexcept>

#include "datapath/eal/mbuf.h"
#include "datapath/os/log.h"

namespace verbsd::datapath {
namespace {

using namespace std::chrono_literals;

// Without interrupts, a worker sleeps for a fraction of the time that the port has been idle, so
// the latency that it adds is at most that fraction.
constexpr int kIdleTimeDivisor = 4;
constexpr Duration kShortestSleep = 10us;
constexpr Duration kLongestSleep = 4ms;

// Frames wait for room in a full transmit ring, unless it has made no progress for kStallTime.
constexpr size_t kMaxBacklog = 512;
constexpr Duration kStallTime = 200ms;

// The kernel's senders fill any queue. They must leave room in the relay for the workers' frames.
constexpr unsigned kKernelShareOfRelay = Relay::kCapacity / 2;

// With checksum offload, the NIC expects the field to hold the pseudo-header's checksum.
void SetTcpChecksum(rte_mbuf* frame, bool offloaded) {
  uint8_t* ip = BytesOf(frame).data() + frame->l2_len;
  auto* tcp = reinterpret_cast<rte_tcp_hdr*>(ip + frame->l3_len);
  tcp->cksum = 0;
  if (frame->ol_flags & RTE_MBUF_F_TX_IPV4) {
    const auto* v4 = reinterpret_cast<const rte_ipv4_hdr*>(ip);
    tcp->cksum = offloaded ? rte_ipv4_phdr_cksum(v4, 0) : rte_ipv4_udptcp_cksum(v4, tcp);
  } else {
    const auto* v6 = reinterpret_cast<const rte_ipv6_hdr*>(ip);
    tcp->cksum = offloaded ? rte_ipv6_phdr_cksum(v6, 0) : rte_ipv6_udptcp_cksum(v6, tcp);
  }
  if (!offloaded) frame->ol_flags = 0;
}

}  // namespace

class DpdkLink::Queue final : public EthernetQueue {
 public:
  Queue(DpdkLink& link, uint16_t index) : link_(link), port_(link.port_), index_(index) {
    backlog_.reserve(kMaxBacklog);
    OnStart();
  }
  ~Queue() override {
    Free(std::span(received_).first(received_count_));
    Free(backlog_);
  }

  bool Receive() override {
    const bool relayed =
        TryFinishTransmit() && index_ == 0 && link_.relay_.Drain(*this, client().counters());
    if (!port_.is_ready()) return relayed;
    if (std::exchange(interrupt_enabled_, false)) rte_eth_dev_rx_intr_disable(port_.id(), index_);
    if (received_count_ == 0) Fetch();
    if (received_count_ == 0) return relayed;
    last_frame_ = client().now();
    Deliver(std::span(received_).first(std::exchange(received_count_, 0)));
    return true;
  }

  void Transmit(std::span<rte_mbuf*> frames) override {
    if (!port_.is_ready()) return Discard(frames);
    for (rte_mbuf* frame : frames) {
      if (frame->ol_flags & RTE_MBUF_F_TX_TCP_CKSUM) PrepareChecksum(frame);
    }
    last_frame_ = client().now();
    if (TryFinishTransmit()) {
      frames = frames.subspan(Send(frames));
      last_progress_ = client().now();
    }
    const std::span<rte_mbuf*> kept =
        frames.first(std::min(frames.size(), kMaxBacklog - backlog_.size()));
    backlog_.insert(backlog_.end(), kept.begin(), kept.end());
    Discard(frames.subspan(kept.size()));
  }

  bool TryFinishTransmit() override {
    if (backlog_.empty()) return true;
    if (const size_t sent = port_.is_ready() ? Send(backlog_) : 0; sent != 0) {
      backlog_.erase(backlog_.begin(), backlog_.begin() + static_cast<ptrdiff_t>(sent));
      last_progress_ = client().now();
    } else if (client().now() - last_progress_ > kStallTime) {
      Discard(backlog_);
      backlog_.clear();
    }
    return backlog_.empty();
  }

  bool owns_nic() const override { return true; }
  void PassToKernel(Bytes frame) override { link_.netdev_.Write(frame); }
  bool offloads_tcp_checksum() const override { return port_.offloads_tcp_checksum(); }

  std::vector<int> wake_fds() const override {
    if (index_ != 0) return {interrupt_.get(), restarted_.get()};
    return {interrupt_.get(), restarted_.get(), link_.relay_.wake_fd()};
  }

  Time PrepareToSleep() override {
    const Time now = client().now();
    // The relay is not drained while there is a backlog, and will not signal again.
    if (index_ == 0 && backlog_.empty() && link_.relay_.size() != 0) return now;
    if (!port_.is_ready() || !port_.has_interrupts()) {
      return now +
             std::clamp((now - last_frame_) / kIdleTimeDivisor, kShortestSleep, kLongestSleep);
    }
    // A frame that arrived just before the interrupt is enabled raises none, so poll once more.
    interrupt_enabled_ = true;
    rte_eth_dev_rx_intr_enable(port_.id(), index_);
    if (received_count_ == 0) Fetch();
    return received_count_ == 0 ? kNever : now;
  }

  uint64_t TakeOverruns() override {
    if (index_ != 0) return 0;
    const uint64_t total = port_.Overruns();
    return total - std::min(total, std::exchange(overruns_, total));
  }

  // The driver's descriptor changes whenever the port starts, so the worker waits on our epoll. The
  // interrupt also starts out disabled, so a sleeping worker must wake to enable it.
  void OnStart() {
    if (!port_.has_interrupts()) return;
    epoll_event event{.events = EPOLLIN | EPOLLET};
    epoll_ctl(interrupt_.get(), EPOLL_CTL_ADD, rte_eth_dev_rx_intr_ctl_q_get_fd(port_.id(), index_),
              &event);
    eventfd_write(restarted_.get(), 1);
  }

 private:
  // A driver may advertise the offload and yet refuse it for some frames, as ena can for IPv6.
  void PrepareChecksum(rte_mbuf* frame) {
    if (offloads_tcp_checksum()) {
      SetTcpChecksum(frame, /*offloaded=*/true);
      if (rte_eth_tx_prepare(port_.id(), index_, &frame, 1) == 1) return;
    }
    SetTcpChecksum(frame, /*offloaded=*/false);
  }
  size_t Send(std::span<rte_mbuf*> frames) {
    return rte_eth_tx_burst(port_.id(), index_, frames.data(),
                            static_cast<uint16_t>(frames.size()));
  }
  void Fetch() { received_count_ = rte_eth_rx_burst(port_.id(), index_, received_.data(), kBurst); }

  DpdkLink& link_;
  EthPort& port_;
  uint16_t index_;
  UniqueFd interrupt_{CheckCall(epoll_create1(EPOLL_CLOEXEC), "opening a port's queue")};
  UniqueFd restarted_ = MakeEventFd();
  bool interrupt_enabled_ = false;
  Time last_frame_{};
  Time last_progress_{};
  std::vector<rte_mbuf*> backlog_;
  uint64_t overruns_ = 0;
  size_t received_count_ = 0;
  std::array<rte_mbuf*, kBurst> received_{};
};

DpdkLink::DpdkLink(const Dpdk& dpdk, const std::string& port, const std::string& netdev,
                   unsigned workers)
    : pool_(dpdk.pool()), port_(dpdk, port, workers), netdev_(netdev, port_.mac()) {
  for (uint16_t i = 0; i < port_.queues(); ++i) {
    queues_.push_back(std::make_unique<Queue>(*this, i));
  }
  while (queues_.size() < workers) {
    queues_.push_back(std::make_unique<RelayQueue>(relay_));
  }
  Log(Severity::kInfo, netdev, " is DPDK's port ", port_.name(), ": ", port_.Describe(),
      dpdk.has_huge_pages() ? ", huge pages" : ", ordinary pages");
}

void DpdkLink::ApplyNetdevState(const Netdev& netdev) {
  port_.SetMac(netdev.mac);
  if (netdev.mtu > port_.max_mtu()) {
    throw std::runtime_error(absl::StrCat("the port ", port_.name(), " cannot carry MTU ",
                                          netdev.mtu, ": `ip link set ", netdev.name, " mtu ",
                                          port_.max_mtu(), "`"));
  }
  port_.SetMtu(netdev.mtu);
  for (uint16_t i = 0; i < port_.queues(); ++i) static_cast<Queue&>(*queues_[i]).OnStart();
}

void DpdkLink::ReadTap() {
  std::array<uint8_t, Dpdk::kJumboFrameRoom + 1> bytes;
  const bool has_room = relay_.size() < kKernelShareOfRelay;
  Burst frames;
  for (size_t i = 0; i < kBurst; ++i) {
    const size_t size = netdev_.Read(bytes);
    if (size == 0) break;
    const Bytes read = Bytes(bytes).first(std::min(size, bytes.size()));
    if (rte_mbuf* frame = has_room ? CopyToBuffer(pool_, read) : nullptr) {
      frames.push_back(frame);
    } else {
      relay_.CountLost();
    }
  }
  relay_.Push({frames.data(), frames.size()});
}

}  // namespace verbsd::datapath
