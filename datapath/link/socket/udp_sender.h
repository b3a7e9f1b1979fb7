#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include <boost/container/static_vector.hpp>

#include "datapath/link/socket/udp_socket.h"
#include "protocol/roce/base/port.h"
#include "protocol/wire/icrc.h"

namespace verbsd::datapath {

// Sends RoCEv2 packets through a kernel socket. They are built side by side in one buffer, so a run
// of one size leaves as a single GSO send, and many runs share a system call.
//
// The ICRC covers headers that the kernel writes, so they must be predicted. A socket that is not
// connected and may not fragment sends IPv4 identification 0, and the kernel numbers the segments
// of a GSO send from there.
class UdpSender final : public roce::PacketSink {
 public:
  static constexpr size_t kMaxSegments = 64;

  struct Outcome {
    size_t failed = 0;        // Packets that the kernel refused.
    size_t gso_segments = 0;  // Packets that it accepted as GSO segments.
    // A flow that would have gained from GSO, had its peer been known to take it.
    wire::Flow unproven_flow;
    std::shared_ptr<roce::Peer> unproven_peer;
  };

  explicit UdpSender(int interface);

  void Open(const wire::Flow& flow, roce::Peer* peer, bool gso);
  MutableBytes Reserve(size_t size) override;
  void Commit() override;
  void CommitCorrupted() override;

  // As LinkQueue::Flush. Returns what has become of the packets sent since the last call.
  Outcome Flush(bool more);

 private:
  // The kernel treats a GSO send as one datagram. With its link header it must also fit the usual
  // 64 KiB limit for passing through a device unsegmented.
  static constexpr size_t kMaxRunBytes = 65'400;
  static constexpr size_t kMaxRuns = 64;
  // Once this much is waiting it is sent, so that the peer can start on it.
  static constexpr size_t kEnoughBytes = 32 << 10;

  struct Run {
    wire::Flow flow;
    iovec payloads;
    size_t segment_size = 0;  // Only the last segment may be shorter.
    uint16_t segments = 0;
  };

  // The parts of a message that msghdr only points to.
  struct Addressing {
    sockaddr_in6 to;
    alignas(cmsghdr) std::array<uint8_t, 160> control;
  };

  bool FitsLastRun(size_t size) const;
  wire::Icrc IcrcFor(size_t size) const;
  void Send();
  msghdr MakeHeader(Run& run, Addressing& addressing) const;
  bool TryReopenOnSamePort();

  int interface_;
  UdpSocket socket_;
  uint16_t port_;
  bool flow_labels_allowed_ = true;
  Outcome outcome_;

  wire::Flow flow_;
  roce::Peer* peer_ = nullptr;
  bool gso_ = false;
  size_t reserved_ = 0;
  bool extends_run_ = false;      // The reserved packet will join the last run.
  bool run_is_open_ = false;      // The last run is of `flow_`, and has no short segment.
  bool run_is_overflow_ = false;  // The last run began in this burst, since others were sent.
  wire::Icrc icrc_;               // This is for the last run's segments.
  boost::container::static_vector<Run, kMaxRuns> runs_;
  size_t used_ = 0;
  alignas(64) std::array<uint8_t, kEnoughBytes + kMaxRunBytes> buffer_;
};

}  // namespace verbsd::datapath
