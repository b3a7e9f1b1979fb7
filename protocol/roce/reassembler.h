#pragma once

#include <cstdint>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/wire/packet.h"

namespace verbsd::roce {

// Why the responder cannot execute a request, and how it reports that (IBTA 9.9.3).
struct RequestFault {
  wire::NakCode code;
  uint32_t psn;                  // The first packet that was not placed.
  ibv_wc_status receive_status;  // The status of the receive WQE in use, if any.
  const char* why;

  static RequestFault Invalid(uint32_t psn, const char* why) {
    return {wire::NakCode::kInvalidRequest, psn, IBV_WC_REM_INV_REQ_ERR, why};
  }
  static RequestFault Denied(uint32_t psn, const char* why) {
    return {wire::NakCode::kRemoteAccessError, psn, IBV_WC_LOC_ACCESS_ERR, why};
  }
  static RequestFault BadKey(uint32_t psn) {
    return Denied(psn, "the peer's rkey does not allow that access to that range");
  }
  static RequestFault Unmapped(uint32_t psn) {
    return Denied(psn, "the memory behind a region is no longer mapped");
  }

  void CountIn(QueuePair& qp) const {
    if (code == wire::NakCode::kInvalidRequest) qp.Count(PortCounter::kRespInvalidRequest);
    if (code == wire::NakCode::kRemoteAccessError) qp.Count(PortCounter::kRespRemoteAccessErrors);
  }
};

// Validates and places the packets of SENDs and WRITEs, given in PSN order, and completes their
// receives (IBTA 9.7.4.1). RC and UC differ only in how they handle a fault.
class Reassembler {
 public:
  explicit Reassembler(QueuePair& qp) : qp_(qp) {}

  bool in_message() const { return kind_ != 0; }

  // Returns false if the packet needs a receive WQE and none is posted.
  bool ClaimReceiveFor(const wire::Packet& packet);
  Failure<RequestFault> Place(const wire::Packet& packet);
  // Places a middle packet of the current WRITE, whose PSN is `ahead` past the ePSN `next_psn`.
  // Returns false if the packet can only be placed in order.
  bool PlaceOutOfOrder(const wire::Packet& packet, uint32_t next_psn, uint64_t ahead);
  Failure<RequestFault> Flush();
  void AbandonMessage() { kind_ = 0; }

 private:
  Failure<RequestFault> CheckSequence(const wire::Packet& packet) const;
  Failure<RequestFault> PlaceSend(const wire::Packet& packet);
  Failure<RequestFault> PlaceWrite(const wire::Packet& packet);
  Failure<RequestFault> CompleteReceive(const wire::Packet& packet);

  QueuePair& qp_;
  unsigned kind_ = 0;  // kSend or kWrite while in a message.
  uint32_t offset_ = 0;
  wire::Reth target_;
  bool unflushed_ = false;
};

}  // namespace verbsd::roce
