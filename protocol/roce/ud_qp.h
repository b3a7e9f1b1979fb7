#pragma once

#include <optional>

#include "protocol/roce/base/queue_pair.h"

namespace verbsd::roce {

// An Unreliable Datagram QP (IBTA 9.8.3): it exchanges one-packet SENDs with any QP.
class UdQp final : public QueuePair {
 public:
  UdQp(const verbs::QpParts& parts, Port& port) : QueuePair(parts, port, wire::Service::kUd) {}

 private:
  void OnModified(unsigned mask) override;
  void OnPacket(Time now, const wire::Envelope& envelope, const wire::Packet& packet) override;
  uint32_t SendPackets(Time now, uint32_t budget) override;
  void Abandon() override;
  bool has_sends_in_progress() const override { return stalled_request_.has_value(); }

  bool NextRequest(verbs::SendRequest& out);
  void Send(verbs::SendRequest& request);

  wire::Psn next_;
  std::optional<verbs::SendRequest> stalled_request_;
};

}  // namespace verbsd::roce
