#pragma once

#include <xdp/xsk.h>

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <absl/functional/function_ref.h>

#include "datapath/link/ethernet_queue.h"

namespace verbsd::datapath {

// An AF_XDP socket on one of a NIC's queues, with the memory for its frames.
class XdpSocket {
 public:
  // A frame has one page, less the link header and the headroom and tailroom that drivers keep.
  static constexpr uint32_t kMaxMtu = 3498;

  // Throws, with the remedy, if it cannot be bound.
  XdpSocket(const Link::Netdev& netdev, uint32_t queue, bool transmits);
  XdpSocket(XdpSocket&&) = delete;

  int fd() const { return xsk_socket__fd(socket_.get()); }

  // Passes a burst of frames to `deliver` without copying, and returns whether there was any.
  bool Receive(absl::FunctionRef<void(std::span<const EthernetQueue::Frame>)> deliver);
  // Copies the first frames to the transmit ring, and returns how many.
  size_t Transmit(std::span<rte_mbuf*> frames);
  // Has the kernel send what is in the transmit ring. Returns false if it must be called again.
  bool TryFinishTransmit();
  uint64_t TakeOverruns();

 private:
  struct Closer {
    void operator()(xsk_umem* umem) const { xsk_umem__delete(umem); }
    void operator()(xsk_socket* socket) const { xsk_socket__delete(socket); }
    void operator()(uint8_t* memory) const { std::free(memory); }
  };

  int TryBind(const Link::Netdev& netdev, uint32_t queue, uint32_t frames);
  void ReclaimSentFrames();

  xsk_ring_prod fill_{};
  xsk_ring_cons receive_{};
  xsk_ring_prod transmit_{};
  xsk_ring_cons completion_{};
  std::unique_ptr<uint8_t, Closer> memory_;
  std::unique_ptr<xsk_umem, Closer> umem_;
  std::unique_ptr<xsk_socket, Closer> socket_;
  std::vector<uint64_t> free_;  // The UMEM addresses of the unused transmit frames.
  uint64_t overruns_ = 0;
};

}  // namespace verbsd::datapath
