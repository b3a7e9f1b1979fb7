#pragma once

#include <cstdint>

#include "protocol/verbs/queue_pair.h"

namespace verbsd::verbs {

// Carries out a WR between two QPs that one thread runs, by copying from one application's memory
// to the other's, with no packet. It serves both transports.
//
// It never fails a QP for a reason that the peer would report. It declines instead, and the WR is
// then sent as packets from its start, so that the transport's own rules decide the outcome. That
// is safe because nothing has completed, and a copy can be repeated.
class DirectTransfer {
 public:
  enum class Outcome : uint8_t { kDeclined, kPart, kWhole };

  // It copies up to `max_bytes` more from `offset`, which it advances.
  DirectTransfer(QueuePair& requester, QueuePair& responder, SendRequest& request, uint32_t& offset,
                 uint32_t max_bytes);

  Outcome Execute();

 private:
  bool Send();
  bool Write();
  bool Read();
  bool UpdateAtomically();
  bool CompleteReceive(ibv_wc_opcode opcode);
  std::optional<Location> Target(unsigned access) const;
  bool Copy(Gather& from, AddressSpace& to, auto place);
  bool is_last_part() const { return end_ == request_.length; }

  QueuePair& requester_;
  QueuePair& responder_;
  SendRequest& request_;
  uint32_t& offset_;
  const uint32_t end_;
};

}  // namespace verbsd::verbs
