#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <deque>
#include <stdexcept>

#include <absl/strings/str_cat.h>

#include "datapath/eal/mbuf.h"
#include "datapath/link/relay.h"
#include "datapath/link/xdp/xdp_program.h"
#include "datapath/link/xdp/xdp_socket.h"

// This does without DPDK's af_xdp driver, which cannot bind all the queues of some NICs, can block
// for a second on an empty ring, and leaves its program attached when the process is killed.
namespace verbsd::datapath {
namespace {

// Each queue costs 4 MiB of locked memory, and is polled in every burst.
constexpr uint32_t kMaxQueues = 64;

struct QueueCounts {
  uint32_t receive = 1;
  uint32_t transmit = 1;
};

// A driver that does not report its channels is taken to have one queue of each kind.
QueueCounts CountQueues(const std::string& netdev) {
  const UniqueFd any(CheckCall(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0), "asking ethtool"));
  ethtool_channels channels{.cmd = ETHTOOL_GCHANNELS};
  ifreq request{};
  netdev.copy(request.ifr_name, IFNAMSIZ - 1);
  request.ifr_data = reinterpret_cast<char*>(&channels);
  if (ioctl(any.get(), SIOCETHTOOL, &request) != 0) return {};
  const QueueCounts counts{std::max(1U, channels.combined_count + channels.rx_count),
                           std::max(1U, channels.combined_count + channels.tx_count)};
  if (counts.receive > kMaxQueues) {
    throw std::runtime_error(
        absl::StrCat("link af_xdp must bind every receive queue, and ", netdev, " has ",
                     counts.receive, ": use at most ", kMaxQueues, ", as with `ethtool -L ", netdev,
                     channels.combined_count != 0 ? " combined" : " rx", " 4`"));
  }
  return counts;
}

void CheckMtu(const Link::Netdev& netdev) {
  if (netdev.mtu <= XdpSocket::kMaxMtu) return;
  throw std::runtime_error(absl::StrCat(
      "link af_xdp keeps a frame in one page, so it cannot carry MTU ", netdev.mtu,
      ": `ip link set ", netdev.name, " mtu ", XdpSocket::kMaxMtu, "`, or use another link"));
}

// Receives from its share of the sockets, and transmits on the first.
class XdpQueue final : public EthernetQueue {
 public:
  XdpQueue(std::vector<XdpSocket*> sockets, Relay* relay)
      : sockets_(std::move(sockets)), relay_(relay) {}

  bool Receive() override {
    bool worked = relay_ != nullptr && relay_->Drain(*this, client().counters());
    for (XdpSocket* socket : sockets_) {
      worked |= socket->Receive([this](std::span<const Frame> frames) { Deliver(frames); });
    }
    return worked;
  }

  void Transmit(std::span<rte_mbuf*> frames) override {
    const size_t copied = sockets_.front()->Transmit(frames);
    Free(frames.first(copied));
    Discard(frames.subspan(copied));
  }

  bool TryFinishTransmit() override { return sockets_.front()->TryFinishTransmit(); }

  std::vector<int> wake_fds() const override {
    std::vector<int> fds;
    if (relay_ != nullptr) fds.push_back(relay_->wake_fd());
    for (const XdpSocket* socket : sockets_) fds.push_back(socket->fd());
    return fds;
  }

  uint64_t TakeOverruns() override {
    uint64_t sum = 0;
    for (XdpSocket* socket : sockets_) sum += socket->TakeOverruns();
    return sum;
  }

 private:
  std::vector<XdpSocket*> sockets_;
  Relay* relay_;  // Null except on the first worker, which transmits for those with no socket.
};

class AfXdpLink final : public Link {
 public:
  AfXdpLink(const Netdev& netdev, QueueCounts counts, unsigned workers) : program_(counts.receive) {
    const uint32_t owners = std::min({workers, counts.receive, counts.transmit});
    // Some drivers allow a zero-copy bind only once an XDP program is attached.
    program_.Attach(netdev);
    std::vector<std::vector<XdpSocket*>> shares(owners);
    for (uint32_t i = 0; i < counts.receive; ++i) {
      XdpSocket& socket = sockets_.emplace_back(netdev, i, i < owners);
      program_.SetSocket(i, socket.fd());
      shares[i % owners].push_back(&socket);
    }
    for (const std::vector<XdpSocket*>& share : shares) {
      queues_.push_back(std::make_unique<XdpQueue>(share, queues_.empty() ? &relay_ : nullptr));
    }
    while (queues_.size() < workers) {
      queues_.push_back(std::make_unique<RelayQueue>(relay_));
    }
  }

  LinkQueue& queue(size_t worker) override { return *queues_[worker]; }

  void ApplyNetdevState(const Netdev& netdev) override {
    program_.SetAddresses(netdev.addresses);
    CheckMtu(netdev);
  }

 private:
  XdpProgram program_;
  std::deque<XdpSocket> sockets_;
  Relay relay_;
  std::vector<std::unique_ptr<LinkQueue>> queues_;
};

}  // namespace

std::unique_ptr<Link> OpenAfXdpLink(const Link::Netdev& netdev, unsigned workers) {
  CheckMtu(netdev);
  return std::make_unique<AfXdpLink>(netdev, CountQueues(netdev.name), workers);
}

}  // namespace verbsd::datapath
