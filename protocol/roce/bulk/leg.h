#pragma once

#include <cstdint>
#include <memory>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/receiver.h"
#include "protocol/roce/bulk/sender.h"

namespace verbsd::roce::bulk {

// The bulk leg is verbsd's selective retransmission for RC (docs/bulk-leg.md). It is a layer below
// RC, whose rules still hold end to end, so RC retransmits whatever the leg fails to deliver. This
// class negotiates and closes it.
class Leg {
 public:
  explicit Leg(QueuePair& qp) : qp_(qp) {}

  // Lets the leg open to the QP's current peer, if the port allows one there.
  void Connect();
  void Close();

  // Offers the leg to the peer, if an offer is due. The caller sends standard packets meanwhile.
  void Offer(Time now);
  // Any acceptable leg packet opens the leg, since it shows that the peer supports it.
  Drop Admit(const wire::Packet& packet);

  // These return null unless the leg is open. It closes when the QP fails.
  Sender* sender() const { return ends_ ? &ends_->sender : nullptr; }
  Receiver* receiver() const { return ends_ ? &ends_->receiver : nullptr; }

  Time deadline() const { return ends_ ? ends_->receiver.deadline() : kNever; }
  void OnTimer(Time now);

 private:
  struct Ends {
    Ends(QueuePair& qp, Pool& pool) : sender(qp), receiver(qp, pool) {}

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
