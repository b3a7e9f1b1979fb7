#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/pool.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce::bulk {

// The receiving end of a leg: it reorders packets for RC, and sends statuses that tell the sender
// what has arrived and what it may send.
class Receiver {
 public:
  // Out-of-order packets are discarded after this long without data.
  static constexpr Duration kHoldTimeout = std::chrono::seconds(2);

  enum class Arrival : uint8_t { kInOrder, kOutOfOrder, kDiscarded };

  Receiver(QueuePair& qp, Pool& pool);

  // The caller delivers a kInOrder packet, and calls Hold for a kOutOfOrder one. After an in-order
  // packet or a resync, it delivers every packet that Release returns.
  Arrival OnData(Time now, const wire::Packet& packet);
  // Returns whether the packet is the next in order, with none held. Only then may it be a train.
  bool Expects(const wire::Packet& packet) const {
    return packet.beth.bsn == wire::WirePsn(expected_) && received_end_ == expected_;
  }
  void OnResync(const wire::Packet& packet);

  // With `placed`, the payload is in application memory already.
  void Hold(const wire::Packet& packet, bool placed);
  Pool::BufferPtr Release();
  void DiscardHeldResponses();

  void OnOffer() { status_due_ = true; }
  bool status_due() const { return status_due_; }
  bool has_echo() const { return echo_ != wire::Seth::Echo::kNothing; }
  // The status also acknowledges the RC requests before `expected_psn`. Its bitmap is lengthened
  // if that gives the UDP payload `min_size` bytes.
  void SendStatus(Time now, wire::Psn expected_psn, size_t min_size = 0);

  Time deadline() const {
    return expected_ < received_end_ ? last_arrival_ + kHoldTimeout : kNever;
  }
  void OnDeadline();

 private:
  Pool::BufferPtr& Slot(wire::Psn bsn) { return slots_[wire::WirePsn(bsn) & (slots_.size() - 1)]; }
  void Grow(size_t span);
  // The bitmap in a status has one bit for each BSN, and must fit in the path MTU.
  uint32_t max_span() const { return 8 * qp_.mtu(); }

  QueuePair& qp_;
  Pool& pool_;
  std::shared_ptr<Peer> peer_;
  uint32_t queue_capacity_;  // The packets that may be queued for this port, from all hosts.

  wire::Psn expected_;                  // The next bulk sequence number (BSN) to deliver.
  wire::Psn received_end_;              // One past the highest BSN received.
  wire::Psn abandoned_end_;             // The sender has abandoned the missing BSNs before this.
  std::vector<Pool::BufferPtr> slots_;  // A ring for [expected_, received_end_), sized 2^n.
  Time last_arrival_{};

  bool status_due_ = false;
  wire::Seth::Echo echo_ = wire::Seth::Echo::kNothing;
  wire::Beth echoed_;
  uint8_t duplicates_ = 0;
};

}  // namespace verbsd::roce::bulk
