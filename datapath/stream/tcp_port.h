#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "datapath/net/port.h"
#include "datapath/stream/tcp_steering.h"
#include "datapath/worker/timer_wheel.h"
#include "protocol/tcp/stack.h"

namespace verbsd::datapath {

// One worker's TCP on a port that DPDK owns: joins a stack to the link, the timers and the other
// workers. All but its constructor's arguments belong to that worker, or to whoever has it paused.
class TcpPort final : private Port::Tcp, private tcp::Port, private Timer {
 public:
  struct Spec {
    uint16_t link_port;    // Polls the link. It is the RoCE device's, if there is one.
    uint16_t device_port;  // The iWARP device's, which has the addresses and counters.
    tcp::SipKey secret;
    tcp::Settings settings;
  };

  // `ended_fd` is an eventfd, written when TakeEnded has something.
  TcpPort(Worker& worker, const Spec& spec, const TcpSteering& steering, int ended_fd);
  TcpPort(const TcpPort&) = delete;
  TcpPort& operator=(const TcpPort&) = delete;
  // Resets the connections that are still closing.
  ~TcpPort() override;

  tcp::Stack& stack() { return stack_; }
  // The steered connections that have left its stack.
  std::vector<tcp::Endpoints> TakeEnded() { return std::exchange(ended_, {}); }

 private:
  // What goes with a segment from one worker to another.
  enum Note : uint32_t { kSummed = 1, kDeclined = 2 };

  bool OnSegment(const wire::Datagram& datagram, bool summed) override;
  void OnForwarded(rte_mbuf* datagram) override;
  void Transmit() override;

  size_t mtu() const override;
  bool sums() const override;
  MutableBytes Reserve(size_t size) override;
  void Commit(const wire::IpAddress& destination) override;
  bool PassOn(const tcp::Endpoints& ends, Bytes datagram) override;
  void OnRemoved(const tcp::Endpoints& ends) override;

  void OnExpiry(Time now) override { stack_.OnTimer(now); }

  std::optional<size_t> OwnerOf(const tcp::Endpoints& ends) const;
  void SendTo(size_t worker, Bytes datagram, uint32_t notes);

  Worker& worker_;
  datapath::Port& link_port_;
  datapath::Port& device_port_;
  const TcpSteering& steering_;
  int ended_fd_;
  std::vector<tcp::Endpoints> ended_;
  rte_mbuf* building_ = nullptr;
  // For a frame to the kernel, and for a segment when no buffer is free.
  std::array<uint8_t, Dpdk::kJumboFrameRoom> scratch_{};
  tcp::Stack stack_;
};

}  // namespace verbsd::datapath
