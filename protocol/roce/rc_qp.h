#pragma once

#include "protocol/roce/queue_pair.h"
#include "protocol/roce/requester.h"
#include "protocol/roce/responder.h"

namespace verbsd::roce {

// Reliable connection: a requester and a responder that share a path.
class RcQp final : public QueuePair {
 public:
  RcQp(const verbs::QpParts& parts, Port& port) : QueuePair(parts, port, wire::Service::kRc) {}

  void Settle() override;
  Time deadline() const override { return requester_.deadline(); }
  void OnTimer(Time now) override { requester_.OnTimer(now); }
  ibv_qp_attr Query() const override;
  std::optional<TimeWait::Entry> remains() const override;

 private:
  void OnModified(unsigned mask) override;
  void OnPacket(Time now, const wire::Datagram& datagram, const wire::Packet& packet) override;
  uint32_t SendPackets(Time now, uint32_t budget) override;
  void Abandon() override;
  bool has_sends_in_progress() const override { return !requester_.idle(); }

  Requester requester_{*this};
  Responder responder_{*this};
};

}  // namespace verbsd::roce
