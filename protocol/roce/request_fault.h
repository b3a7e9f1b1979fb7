#pragma once

#include <infiniband/verbs.h>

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

}  // namespace verbsd::roce
