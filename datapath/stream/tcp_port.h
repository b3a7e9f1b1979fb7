#pragma once

#include <array>
#include <optional>

#include <absl/container/flat_hash_map.h>

#include "datapath/net/mailbox.h"
#include "datapath/os/message_queue.h"
#include "protocol/tcp/stack.h"

namespace verbsd::datapath {

// Says which TCP segments on an interface are ours, and for which worker. The rest are the
// kernel's. Workers only read it, and the control thread changes it with all of them paused.
struct TcpSteering {
  // This worker has the listeners, and each connection until it has a QP.
  static constexpr size_t kHomeWorker = 0;

  absl::flat_hash_map<tcp::Endpoints, size_t> connections;
  absl::flat_hash_map<uint16_t, int> listener_counts;  // The key is the TCP port.
};

// One worker's side of our own TCP, which an iWARP device uses on a NIC that DPDK owns. It joins a
// tcp::Stack to the interface, the timers and the other workers.
class TcpPort final : private WorkerInterface::Protocol,
                      private Mailbox::Recipient,
                      private tcp::IpLayer,
                      private Timer {
 public:
  // What the workers of one device share.
  struct Shared {
    tcp::SipKey secret;
    tcp::Settings settings;
    TcpSteering steering;
    MessageQueue<tcp::Endpoints> removed;  // The steered connections that have left a stack.
  };

  TcpPort(EventLoop& loop, Mailbox& mailbox, const WorkerDevice& device, Shared& shared);
  // Resets the connections that are still closing.
  ~TcpPort() override;

  tcp::Stack& stack() { return stack_; }

 private:
  // These flags go with a segment from one worker to another.
  enum Note : uint32_t { kChecksumVerified = 1, kDeclined = 2 };

  bool OnOtherDatagram(Bytes ip, PortCounter /*drop*/, bool l4_checksum_verified) override {
    return OnDatagram(ip, l4_checksum_verified);
  }
  bool OnDatagram(Bytes ip, bool l4_checksum_verified);
  void OnForwarded(Bytes ip, uint32_t note) override;
  void EndBurst() override;
  PortCounters& counters() override { return device_.counters.port; }

  size_t mtu() const override;
  bool offloads_checksum() const override;
  MutableBytes Reserve(size_t size) override;
  void Commit(const wire::IpAddress& destination) override;
  bool ForwardUnmatched(const tcp::Endpoints& ends, Bytes datagram) override;
  void OnRemoved(const tcp::Endpoints& ends) override;

  void OnExpiry(Time now) override { stack_.OnTimer(now); }

  std::optional<size_t> WorkerOf(const tcp::Endpoints& ends) const;

  EventLoop& loop_;
  Mailbox& mailbox_;
  WorkerDevice device_;
  Shared& shared_;
  rte_mbuf* reserved_ = nullptr;
  // This holds a frame for the kernel, or a segment when no buffer is free.
  std::array<uint8_t, Dpdk::kJumboFrameRoom> scratch_{};
  tcp::Stack stack_;
};

}  // namespace verbsd::datapath
