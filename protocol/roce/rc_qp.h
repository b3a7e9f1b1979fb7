#pragma once

#include "protocol/roce/ack_hold.h"
#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/path.h"
#include "protocol/roce/requester.h"
#include "protocol/roce/responder.h"

namespace verbsd::roce {

// A Reliable Connection QP (IBTA 9.7): a requester and a responder that share a path. An XRC QP
// (annex A14) is one that uses only its requester, or only its responder.
class RcQp final : public QueuePair {
 public:
  RcQp(const verbs::QpParts& parts, Port& port)
      : QueuePair(parts, port,
                  parts.type == IBV_QPT_RC ? wire::Service::kRc : wire::Service::kXrc) {}

  void EndReceiveBatch() override;
  void OnResumed(Time now) override;
  void SendHeldAck() override;
  void WithholdAcks() override;
  void BypassSharedWindow(uint32_t packets) override;
  void OnSuspended() override;
  Time deadline() const override;
  void OnTimer(Time now) override;
  ibv_qp_attr Query() const override;
  verbs::Observation Observe(Time now) override;
  std::optional<TimeWait::Entry> time_wait_entry() const override;
  bool MayAsk(const verbs::QueuePair& peer, unsigned access) const override;

 private:
  Pairing PairWith(const verbs::QueuePair& peer) override;
  void OnModified(unsigned mask) override;
  void OnPacket(Time now, const wire::Envelope& envelope, const wire::Packet& packet) override;
  bool Expects(const wire::Packet& train) const override;
  void OnPeerChanged() override { path_.OnPeerChanged(); }
  void OnCnp(Time now) override;
  uint32_t SendPackets(Time now, uint32_t budget) override;
  void Abandon() override;
  bool has_sends_in_progress() const override { return !requester_.idle(); }

  void NoteArrival(Time now, const wire::Packet& packet);
  void OnStandardPacket(Time now, const wire::Packet& packet);
  void Deliver(Time now, const wire::Packet& packet);
  void OnLegPacket(Time now, const wire::Packet& packet);
  void OnLegData(Time now, const wire::Packet& packet);
  void DeliverHeld(Time now);
  void OnRepeat(Time now);
  void FlushOtherHalf(const wire::Packet& packet);
  void OnCongestionMark(Time now, uint32_t packets);
  uint32_t Repair(uint32_t budget);
  void AcknowledgeBeforeReply(Time now, size_t reply_size);
  uint32_t SendRequests(Time now, uint32_t budget);
  bulk::Receiver* leg_receiver() const { return path_.leg().receiver(); }

  Path path_{*this};
  Requester requester_{*this, path_};
  Responder responder_{*this, path_};
  std::unique_ptr<wire::Packet> stalled_atomic_;  // It has yet to be executed.
  Time next_cnp_{};
  bool cnp_due_ = false;
  bool responses_first_ = false;
  AckHold ack_hold_;
  uint32_t batch_requests_ = 0;  // New requests since EndReceiveBatch.
  Time batch_time_{};
  // When the peer last sent a request of its own, and an answer to one of ours.
  Time heard_at_{};
  Time answered_at_{};
  // The consecutive times that the peer has asked again for what the responder had answered.
  struct {
    wire::Psn expected;
    Time at{};
    uint32_t count = 0;
  } repeats_;
};

}  // namespace verbsd::roce
