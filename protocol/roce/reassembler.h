#pragma once

#include <cstdint>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/wire/packet.h"

namespace verbsd::roce {

// Why a request cannot be carried out.
struct RequestFault {
  wire::NakCode code;
  uint32_t psn;                  // The first packet that was not placed.
  ibv_wc_status receive_status;  // For a receive that the message was using.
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
