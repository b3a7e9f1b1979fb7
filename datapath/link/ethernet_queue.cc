#include "datapath/link/ethernet_queue.h"

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

EthernetQueue::~EthernetQueue() { rte_pktmbuf_free(reserved_); }

// Sending.

roce::PacketSink& EthernetQueue::Open(const wire::Flow& flow, roce::Peer* /*peer*/) {
  if (flow_ == flow) return *this;
  flow_ = flow;
  has_next_hop_ = client().Address(AddressPair::Of(flow), headers_.ethernet);
  header_size_ = sizeof headers_.ethernet + flow.header_size();
  payload_size_ = 0;
  return *this;
}

MutableBytes EthernetQueue::Reserve(size_t size) {
  if (std::exchange(payload_size_, size) != size) {
    icrc_ = wire::Icrc(wire::EmitDatagramHeaders(*flow_, size, headers_.ip_and_udp));
  }
  if (reserved_ == nullptr) reserved_ = rte_pktmbuf_alloc(client().pool());
  if (reserved_ == nullptr) return MutableBytes(discarded_).first(size);
  reserved_->pkt_len = reserved_->data_len = static_cast<uint16_t>(header_size_ + size);
  // A copy of fixed size is quickest. The payload overwrites what IPv4's headers leave over.
  std::memcpy(BytesOf(reserved_).data(), &headers_, sizeof headers_);
  return BytesOf(reserved_).last(size);
}

void EthernetQueue::SendReserved(bool corrupted) {
  rte_mbuf* frame = std::exchange(reserved_, nullptr);
  if (frame == nullptr) return Count(PortCounter::kDropNoBuffer);
  icrc_.Seal(BytesOf(frame).last(payload_size_));
  if (corrupted) BytesOf(frame).back() ^= 1;
  if (has_next_hop_) return SendFrame(frame);
  client().AwaitNextHop(AddressPair::Of(*flow_), frame);
}

void EthernetQueue::SendDatagram(const wire::IpAddress& destination, rte_mbuf* datagram) {
  Bytes ip = BytesOf(datagram);
  const AddressPair ends{destination.is_v4()
                             ? wire::IpAddress::FromV4(Take<wire::Ipv4Header>(ip).source)
                             : Take<wire::Ipv6Header>(ip).source,
                         destination};
  wire::EthernetHeader header;
  const bool has_next_hop = client().Address(ends, header);
  std::memcpy(rte_pktmbuf_prepend(datagram, sizeof header), &header, sizeof header);
  if (has_next_hop) return SendFrame(datagram);
  client().AwaitNextHop(ends, datagram);
}

void EthernetQueue::SendFrame(rte_mbuf* frame) {
  queued_.push_back(frame);
  if (queued_.size() == kBurst) TransmitQueued();
}

// The next hop may change between bursts, so the flow is opened afresh.
void EthernetQueue::Flush(bool /*more*/) {
  flow_.reset();
  if (!queued_.empty()) TransmitQueued();
}

void EthernetQueue::TransmitQueued() {
  Transmit({queued_.data(), queued_.size()});
  queued_.clear();
}

void EthernetQueue::Discard(std::span<rte_mbuf*> frames) {
  if (frames.empty()) return;
  Count(PortCounter::kDropTxFailed, frames.size());
  Free(frames);
}

// Receiving.

void EthernetQueue::Deliver(std::span<rte_mbuf*> buffers) {
  boost::container::static_vector<Frame, kBurst> frames;
  for (rte_mbuf* buffer : buffers) {
    // Some drivers use less of a buffer than there is, and chain the rest.
    if (rte_pktmbuf_linearize(buffer) != 0) {
      Count(PortCounter::kDropBadLength);
      continue;
    }
    const uint64_t checksum = buffer->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK;
    frames.push_back({BytesOf(buffer), checksum == RTE_MBUF_F_RX_L4_CKSUM_GOOD});
  }
  Deliver({frames.data(), frames.size()});
  Free(buffers);
}

void EthernetQueue::Deliver(std::span<const Frame> frames) {
  while (!frames.empty()) {
    const auto& [frame, verified] = frames.front();
    wire::Datagram datagram;
    const Drop drop = wire::ParseDatagram(wire::IpDatagramOf(frame), datagram);
    if (drop && !client().OnOtherFrame(frame, *drop, verified)) PassToKernel(frame);
    frames = frames.subspan(drop ? 1 : DeliverRun(frames, datagram));
  }
}

// Delivers the first frame with those that repeat its headers, and returns how many that is.
size_t EthernetQueue::DeliverRun(std::span<const Frame> frames, const wire::Datagram& first) {
  const Bytes model = frames.front().bytes;
  const auto offset = static_cast<size_t>(first.payload.data() - model.data());
  boost::container::static_vector<Bytes, kBurst> payloads{first.payload};
  for (const Frame& next : frames.subspan(1)) {
    if (next.bytes.size() != model.size() ||
        std::memcmp(next.bytes.data(), model.data(), offset) != 0) {
      break;
    }
    payloads.push_back(next.bytes.subspan(offset, first.payload.size()));
  }
  if (!client().OnRun({first, {payloads.data(), payloads.size()}})) {
    for (const Frame& frame : frames.first(payloads.size())) PassToKernel(frame.bytes);
  }
  return payloads.size();
}

}  // namespace verbsd::datapath
