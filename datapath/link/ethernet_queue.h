#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>

#include "datapath/link/link.h"
#include "protocol/wire/icrc.h"

namespace verbsd::datapath {

// What the links that carry whole Ethernet frames have in common. It builds each packet in a DPDK
// buffer behind a copy of its flow's headers, and parses only the first frame of each run that
// arrives. A subclass moves the frames.
class EthernetQueue : public LinkQueue, private roce::PacketSink {
 public:
  struct Frame {
    Bytes bytes;
    bool l4_checksum_verified = false;  // The NIC has checked the TCP or UDP checksum.
  };

  ~EthernetQueue() override;

  EthernetQueue* ethernet() final { return this; }
  roce::PacketSink& Open(const wire::Flow& flow, roce::Peer* peer) final;
  void Flush(bool more) final;

  // Takes a buffer that starts at the IP header, and queues it for the next hop.
  void SendDatagram(const wire::IpAddress& destination, rte_mbuf* datagram);
  // Takes a complete frame, and queues it.
  void SendFrame(rte_mbuf* frame);

  // Takes ownership of at most kBurst frames, sends them at once, and counts those that it cannot.
  virtual void Transmit(std::span<rte_mbuf*> frames) = 0;
  // On a NIC that it owns, the link sees all traffic, and the kernel gets only what it passes on.
  virtual bool owns_nic() const { return false; }
  virtual void PassToKernel(Bytes /*frame*/) {}
  virtual bool offloads_tcp_checksum() const { return false; }

 protected:
  // Both pass at most kBurst frames to the client. The second takes them from a driver, and frees
  // them.
  void Deliver(std::span<const Frame> frames);
  void Deliver(std::span<rte_mbuf*> buffers);
  // Counts and frees frames that could not be sent.
  void Discard(std::span<rte_mbuf*> frames);

 private:
  MutableBytes Reserve(size_t size) final;
  void Commit() final { SendReserved(/*corrupted=*/false); }
  void CommitCorrupted() final { SendReserved(/*corrupted=*/true); }
  void SendReserved(bool corrupted);
  size_t DeliverRun(std::span<const Frame> frames, const wire::Datagram& first);
  void TransmitQueued();

  // The open flow, and the headers and ICRC of its packets of `payload_size_` bytes.
  std::optional<wire::Flow> flow_;
  bool has_next_hop_ = false;
  size_t payload_size_ = 0;
  size_t header_size_ = 0;
  struct {
    wire::EthernetHeader ethernet;
    wire::HeaderBuffer ip_and_udp;
  } headers_{};
  wire::Icrc icrc_;

  rte_mbuf* reserved_ = nullptr;
  Burst queued_;
  // A packet is built here, and then dropped, when no buffer is free.
  std::array<uint8_t, wire::kMaxMtu + wire::kMaxXrcOverhead> discarded_{};
};

}  // namespace verbsd::datapath
