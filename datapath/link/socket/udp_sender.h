#pragma once

#include <array>
#include <cstdint>

#include "datapath/eal/dpdk.h"
#include "datapath/link/socket/udp_socket.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::datapath {

// Sends RoCEv2 datagrams through a kernel socket, many to a system call.
//
// The ICRC covers headers that the kernel writes, so they must be predicted. A socket that is not
// connected and may not fragment sends IPv4 identification 0, and the kernel numbers the segments
// of a GSO send from there.
class UdpSender {
 public:
  struct Outcome {
    size_t failed = 0;        // Datagrams that the kernel refused.
    size_t gso_segments = 0;  // Datagrams that it accepted as GSO segments.
    bool gso_failed = false;
  };

  explicit UdpSender(int interface);

  // Returns whether a datagram could be the next GSO segment of the last message.
  bool CanExtend(const wire::Flow& flow, size_t size) const;
  // Extend adds a segment, and Begin starts a message. Both set the source port and identification
  // as the kernel will, and the ICRC. A datagram must last until Send, and at most kBurst may wait.
  void Extend(MutableBytes datagram);
  void Begin(const wire::Flow& flow, MutableBytes datagram);

  Outcome Send();

 private:
  struct Message {
    wire::Flow flow;
    size_t first = 0;  // The index of its first segment in `payloads_`.
    size_t segments = 0;
    size_t segment_size = 0;  // With IP and UDP headers. Only the last may be shorter.
    sockaddr_in6 to{};
    alignas(cmsghdr) std::array<uint8_t, 160> control{};
  };

  msghdr MakeHeader(Message& message);
  bool TryReopenOnSamePort();

  int interface_;
  UdpSocket socket_;
  uint16_t port_;
  bool flow_labels_allowed_ = true;
  bool extendable_ = false;  // The last message has no short segment yet.
  size_t message_count_ = 0;
  size_t payload_count_ = 0;
  std::array<Message, kBurst> messages_;
  std::array<iovec, kBurst> payloads_{};
};

}  // namespace verbsd::datapath
