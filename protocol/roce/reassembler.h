#pragma once

#include <cstdint>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/request_fault.h"
#include "protocol/wire/packet.h"

namespace verbsd::roce {

// Places the packets of SENDs and WRITEs, given in order, and completes their receives. RC and UC
// differ only in what they do about a fault.
class Reassembler {
 public:
  explicit Reassembler(QueuePair& qp) : qp_(qp) {}

  bool in_message() const { return kind_ != 0; }

  // False if the packet needs a receive and none is posted.
  bool IsReadyFor(const wire::Packet& packet);
  Failure<RequestFault> Place(const wire::Packet& packet);
  // Places a middle packet of the WRITE in progress, which comes `ahead` packets after `next_psn`,
  // the one that is due. False if it must wait for its turn.
  bool PlaceEarly(const wire::Packet& packet, uint32_t next_psn, uint64_t ahead);
  // Makes sure that all it was given is in memory.
  Failure<RequestFault> Flush();
  void AbandonMessage() { kind_ = 0; }

 private:
  Failure<RequestFault> CheckSequence(const wire::Packet& packet) const;
  Failure<RequestFault> PlaceSend(const wire::Packet& packet);
  Failure<RequestFault> PlaceWrite(const wire::Packet& packet);
  Failure<RequestFault> Deliver(const wire::Packet& packet);

  QueuePair& qp_;
  unsigned kind_ = 0;  // kSend or kWrite while in a message.
  uint32_t offset_ = 0;
  wire::Reth target_;
  bool unflushed_ = false;
};

}  // namespace verbsd::roce
