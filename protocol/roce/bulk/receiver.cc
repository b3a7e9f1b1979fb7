#include "protocol/roce/bulk/receiver.h"

#include <algorithm>
#include <bit>

#include "protocol/assert.h"

namespace verbsd::roce::bulk {

using Echo = wire::Seth::Echo;

Receiver::Receiver(QueuePair& qp, Pool& pool)
    : qp_(qp), pool_(pool), peer_(qp.peer()), queue_capacity_(qp.port().queue_capacity()) {}

Receiver::Arrival Receiver::OnData(Time now, const wire::Packet& packet) {
  peer_->census.OnDataFrom(now, peer_->census_mark);
  last_arrival_ = now;
  const wire::Psn bsn = wire::RestorePsn(packet.beth.bsn, expected_);
  // A status is sent at once when a gap opens or closes.
  status_due_ |= packet.ack_request || bsn != received_end_;
  if (bsn >= expected_ + max_span()) {
    qp_.CountDrop(PortCounter::kDropBulkNoRoom);
    return Arrival::kDiscarded;
  }
  echo_ = Echo::kData;
  echoed_ = packet.beth;
  if (bsn == expected_) {
    expected_ += packet.count();
    echoed_.bsn = wire::WirePsn(expected_ - 1);
    received_end_ = std::max(received_end_, expected_);
    return Arrival::kInOrder;
  }
  if (bsn > expected_ && (bsn >= received_end_ || !Slot(bsn))) return Arrival::kOutOfOrder;
  ++duplicates_;
  qp_.Count(PortCounter::kBulkDuplicatePkts);
  return Arrival::kDiscarded;
}

void Receiver::Hold(const wire::Packet& packet, bool placed) {
  Pool::BufferPtr held = pool_.Take(peer_->buffers_held[qp_.port().worker()]);
  if (held == nullptr) return qp_.CountDrop(PortCounter::kDropBulkNoRoom);
  qp_.Count(placed ? PortCounter::kBulkPlacedPkts : PortCounter::kBulkHeldPkts);
  const size_t size = packet.payload.size();
  if (held->bytes.size() < size) held->bytes.resize(size);
  if (!placed) std::ranges::copy(packet.payload, held->bytes.begin());
  held->packet = packet;
  held->packet.payload = Bytes(held->bytes).first(size);
  held->packet.placed = placed;

  const wire::Psn bsn = wire::RestorePsn(packet.beth.bsn, expected_);
  if (const auto span = static_cast<size_t>(bsn + 1 - expected_); span > slots_.size()) Grow(span);
  received_end_ = std::max(received_end_, bsn + 1);
  VERBSD_ASSERT(bsn > expected_ && Slot(bsn) == nullptr);
  Slot(bsn) = std::move(held);
}

void Receiver::Grow(size_t span) {
  std::vector<Pool::BufferPtr> larger(std::bit_ceil(span));
  for (wire::Psn bsn = expected_; bsn < received_end_; ++bsn) {
    larger[wire::WirePsn(bsn) & (larger.size() - 1)] = std::move(Slot(bsn));
  }
  slots_ = std::move(larger);
}

void Receiver::OnResync(const wire::Packet& packet) {
  status_due_ = true;
  echo_ = Echo::kResync;
  echoed_ = packet.beth;
  const wire::Psn bsn = wire::RestorePsn(packet.beth.bsn, expected_);
  if (bsn <= expected_) return;
  qp_.Count(PortCounter::kBulkResyncs);
  abandoned_end_ = bsn;
}

Pool::BufferPtr Receiver::Release() {
  while (expected_ < received_end_) {
    Pool::BufferPtr& slot = Slot(expected_);
    if (slot == nullptr && expected_ >= abandoned_end_) return nullptr;
    ++expected_;
    if (slot != nullptr) return std::move(slot);
  }
  expected_ = received_end_ = std::max(expected_, abandoned_end_);
  return nullptr;
}

void Receiver::SendStatus(Time now, wire::Psn expected_psn, size_t min_size) {
  const uint32_t senders = peer_->census.Senders(now);
  wire::Packet status = qp_.NewPacket(wire::Opcode::kBulkStatus, expected_psn);
  status.service = wire::Service::kBulk;
  status.beth = echoed_;
  status.seth = {
      .expected = wire::WirePsn(expected_),
      .echo = std::exchange(echo_, Echo::kNothing),
      .duplicates = duplicates_,
      .span = static_cast<uint16_t>(std::min(pool_.most_for_one_host() / senders, max_span())),
      .window = static_cast<uint16_t>(queue_capacity_ / senders)};
  VERBSD_ASSERT(expected_ <= received_end_ && received_end_ <= expected_ + std::ssize(slots_));
  const auto bits = static_cast<size_t>(received_end_ - expected_);
  const size_t size =
      std::max((bits + 7) / 8, min_size - std::min(min_size, wire::PacketSize(status, 0)));
  qp_.OpenFlow().Send(status, size, [&](MutableBytes bitmap) {
    std::ranges::fill(bitmap, 0);
    for (size_t i = 0; i < bits; ++i) {
      const bool held = Slot(expected_ + static_cast<int64_t>(i)) != nullptr;
      bitmap[i / 8] |= static_cast<uint8_t>(held << i % 8);
    }
    return true;
  });
  status_due_ = false;
}

// The sender abandons discarded packets that a status has reported, and RC retransmits them.
void Receiver::DiscardHeldResponses() {
  for (wire::Psn bsn = expected_; bsn < received_end_; ++bsn) {
    if (Slot(bsn) != nullptr && Slot(bsn)->packet.is(wire::kResponse)) Slot(bsn).reset();
  }
}

void Receiver::OnDeadline() {
  slots_ = std::vector<Pool::BufferPtr>();
  received_end_ = expected_;
}

}  // namespace verbsd::roce::bulk
