#pragma once

#include <memory>

#include "protocol/roce/rc_qp.h"
#include "protocol/roce/uc_qp.h"
#include "protocol/roce/ud_qp.h"

namespace verbsd::roce {

inline std::unique_ptr<QueuePair> CreateQueuePair(const verbs::QpParts& parts, Port& port) {
  if (parts.type == IBV_QPT_UD) return std::make_unique<UdQp>(parts, port);
  if (parts.type == IBV_QPT_UC) return std::make_unique<UcQp>(parts, port);
  return std::make_unique<RcQp>(parts, port);
}

}  // namespace verbsd::roce
