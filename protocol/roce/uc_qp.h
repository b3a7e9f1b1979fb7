#pragma once

#include <optional>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/reassembler.h"

namespace verbsd::roce {

// An Unreliable Connection QP (IBTA 9.8.2). The loss of a packet drops its whole message.
class UcQp final : public QueuePair {
 public:
  UcQp(const verbs::QpParts& parts, Port& port) : QueuePair(parts, port, wire::Service::kUc) {}

  void EndReceiveBatch() override;

 private:
  void OnModified(unsigned mask) override;
  void OnPacket(Time now, const wire::Envelope& envelope, const wire::Packet& packet) override;
  uint32_t SendPackets(Time now, uint32_t budget) override;
  void Abandon() override;
  bool has_sends_in_progress() const override { return sending_.has_value(); }

  void OnFault(const RequestFault& fault);

  std::optional<verbs::SendRequest> sending_;
  uint32_t segments_sent_ = 0;
  wire::Psn next_;
  wire::Psn expected_;
  Reassembler reassembler_{*this};
};

}  // namespace verbsd::roce
