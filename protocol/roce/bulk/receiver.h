#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/pool.h"
#include "protocol/wire/psn.h"

namespace verbsd::roce::bulk {

// The end of a leg that takes packets in any order, gives them to RC in order, and tells the sender
// what has arrived and what it may send.
class Receiver {
 public:
  // How long early packets are kept for a sender that has gone quiet.
  static constexpr Duration kPatience = std::chrono::seconds(2);

  enum class Arrival : uint8_t { kNext, kEarly, kUseless };

  Receiver(QueuePair& qp, Pool& pool, std::shared_ptr<Peer> peer);

  // The caller passes on a packet that is next, and calls Hold with one that is early. After a next
  // packet or a resync, it passes on all that Release gives.
  Arrival OnData(Time now, const wire::Packet& packet);
  void OnResync(const wire::Packet& packet);

  // With `placed`, the payload is in application memory already.
  void Hold(const wire::Packet& packet, bool placed);
  Pool::Held Release();

  void OnOffer() { status_due_ = true; }
  bool status_due() const { return status_due_; }
  bool has_news() const { return echo_ != wire::Seth::Echo::kNothing; }
  // It also acknowledges the requests before `expected_psn`.
  void SendStatus(Time now, wire::Psn expected_psn);

  Time deadline() const { return expected_ < unseen_ ? last_arrival_ + kPatience : kNever; }
  void OnDeadline();

 private:
  Pool::Held& Slot(wire::Psn bsn) { return slots_[wire::WirePsn(bsn) & (slots_.size() - 1)]; }
  void Grow(size_t span);
  // A status has room for a bit for each.
  uint32_t most_span() const { return 8 * qp_.mtu(); }

  QueuePair& qp_;
  Pool& pool_;
  std::shared_ptr<Peer> peer_;
  uint32_t ring_;  // The packets that may be queued for this port, from all hosts.

  wire::Psn expected_;
  wire::Psn unseen_;               // Nothing from here on has arrived.
  wire::Psn given_up_;             // Nothing before this is waited for.
  std::vector<Pool::Held> slots_;  // From `expected_` to `unseen_`. Its size is a power of two.
  Time last_arrival_{};

  bool status_due_ = false;
  wire::Seth::Echo echo_ = wire::Seth::Echo::kNothing;
  wire::Beth echoed_;
  uint8_t duplicates_ = 0;
};

}  // namespace verbsd::roce::bulk
