#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

#include "datapath/link/socket/udp_socket.h"
#include "protocol/wire/udp_ip.h"

namespace verbsd::datapath {

// Receives what comes to UDP port 4791 on an interface, many datagrams to a system call.
class UdpReceiver {
 public:
  // One flow's UDP payloads, as GRO joined them. All but the last are `segment_size` long.
  struct Arrival {
    wire::Flow flow;
    Bytes payloads;
    size_t segment_size = 0;
  };

  // The first receiver on an interface claims the port, and is the only one to get multicast. The
  // kernel spreads other flows over all of them.
  UdpReceiver(int interface, bool is_first);

  int fd() const { return socket_.fd(); }
  // Returns the size of the receive buffer, as the kernel accounts for it.
  uint32_t buffer_bytes() const { return buffer_bytes_; }

  // The arrivals last until the next call.
  std::span<const Arrival> Receive();
  bool is_drained() const { return drained_; }
  uint64_t TakeOverruns();

 private:
  static constexpr size_t kBatch = 32;

  struct Slot {
    sockaddr_in6 from;
    iovec vector;
    alignas(cmsghdr) std::array<uint8_t, 192> control;
    alignas(64) std::array<uint8_t, 65536> bytes;
  };

  void Prepare(size_t index);
  Arrival Read(size_t index);

  UdpSocket socket_;
  uint32_t buffer_bytes_;
  uint32_t overruns_ = 0;
  size_t batch_ = kBatch;
  bool drained_ = false;
  // The slots are not initialised, so that only the pages in use take memory.
  std::unique_ptr<std::array<Slot, kBatch>> slots_{new std::array<Slot, kBatch>};
  std::array<mmsghdr, kBatch> headers_{};
  std::array<Arrival, kBatch> arrivals_;
};

}  // namespace verbsd::datapath
