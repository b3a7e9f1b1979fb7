#pragma once

#include <cstdint>
#include <memory>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/receiver.h"
#include "protocol/roce/bulk/sender.h"

namespace verbsd::roce::bulk {

// A second way for an RC QP's packets to reach a peer that is verbsd too (docs/bulk-leg.md). It
// lies under RC and hides loss from it. RC's own rules still hold from end to end, so whatever the
// leg fails to deliver, RC sends again. This class opens and closes it.
class Leg {
 public:
  // The shortest WRITE or READ that is bulk data.
  static constexpr uint32_t kLeastPackets = 8;

  explicit Leg(QueuePair& qp) : qp_(qp) {}

  // Takes up a new path.
  void JoinPath();
  void Close();

  // There is bulk data to send, which does not wait for the answer.
  void Offer(Time now);
  // Only a peer that has the leg sends its packets, so any of them opens it.
  Drop Admit(const wire::Packet& packet);

  // Null unless it is open. Failing the QP closes it.
  Sender* sender() const { return ends_ ? &ends_->sender : nullptr; }
  Receiver* receiver() const { return ends_ ? &ends_->receiver : nullptr; }

  Time deadline() const;
  void OnTimer(Time now);

 private:
  struct Ends {
    Ends(QueuePair& qp, Pool& pool, const std::shared_ptr<Peer>& peer)
        : sender(qp, peer), receiver(qp, pool, peer) {}

    Sender sender;
    Receiver receiver;
  };

  bool IsAcceptable(const wire::Packet& packet) const;

  QueuePair& qp_;
  Pool* pool_ = nullptr;  // Null if this path may have no leg.
  std::unique_ptr<Ends> ends_;
  Time next_offer_{};
  uint8_t offers_ = 0;
};

}  // namespace verbsd::roce::bulk
