#pragma once

#include <cstdint>
#include <optional>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/leg.h"
#include "protocol/roce/congestion/pacer.h"
#include "protocol/roce/congestion/round_trip.h"
#include "protocol/roce/congestion/window.h"
#include "protocol/roce/peer/peer.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce {

// Permission to send some packets now, either as standard packets or on the bulk leg.
struct Allowance {
  uint32_t packets = 0;
  bulk::Sender* leg = nullptr;

  // Every packet passes through this before it is sent. It may lead a train of up to `count`, whose
  // allowed length this returns.
  uint32_t Label(wire::Packet& packet, size_t payload_size, uint32_t count = 1) const {
    return leg != nullptr ? leg->Encapsulate(packet, payload_size, count) : count;
  }
  // The last `count` packets that were labelled could not be built, as after a stall.
  void TakeBack(uint32_t count) const {
    if (leg != nullptr) leg->TakeBack(count);
  }
};

// An RC QP's way to its peer. IBTA assumes a fabric that never drops a packet for lack of room, so
// all that Ethernet adds is here: the path says how much may be sent and in which form, and hears
// of acknowledgements and loss. docs/congestion.md gives the rules.
class Path {
 public:
  // Departure from IBTA 9.4.4: a long READ becomes several READ requests of at most this many
  // response packets, because nothing else paces a standard peer's responses.
  static constexpr uint32_t kMaxReadPackets = 64;

  // What the requester has to send next.
  struct Demand {
    uint32_t packets;  // Those that are left of the message.
    bool is_alone;     // It has one packet, and no other request is in progress.
    bool fits_leg;
  };

  explicit Path(QueuePair& qp) : qp_(qp), leg_(qp) {}

  // Starts afresh with the QP's current address vector.
  void Connect();
  // The QP has another record of the same host.
  void OnPeerChanged();
  void Close();
  bulk::Leg& leg() { return leg_; }
  const bulk::Leg& leg() const { return leg_; }

  // Sending. A turn runs from BeginTurn, which returns the budget that DCQCN leaves, to EndTurn.

  uint32_t BeginTurn(Time now, uint32_t budget);
  // Has `retransmit` rebuild what the leg has lost, and returns the packets sent.
  uint32_t Repair(uint32_t budget, bulk::Sender::Retransmit retransmit);
  // If either allows nothing, the QP's owner is woken when that changes.
  Allowance AllowRequests(const Demand& demand, uint32_t budget);
  Allowance AllowResponses(bool on_leg, uint32_t packets, uint32_t budget);
  // Returns how many response packets a new READ request should ask for.
  uint32_t ReadSize(const Allowance& allowance) const;
  // The requests, or their responses, have the PSNs [first, end).
  void OnRequestsSent(const Allowance& allowance, wire::Psn first, wire::Psn end, uint32_t packets);
  void EndTurn(uint32_t sent);
  void BypassSharedWindow(uint32_t packets) { share_->Overdraw(packets); }
  // The QP will not run for a while, so it leaves its part of the shared window to others.
  void ReleaseSharedWindow();

  // Hearing from the peer.

  void StartRequests(wire::Psn first_psn);
  void OnAcknowledged(Time now, wire::Psn before_psn);
  enum class Rewind : uint8_t { kRnrNak, kRnrBackoff, kNak, kTimeout };
  // The requester is about to send again from its oldest unacknowledged PSN.
  void OnRewind(Rewind cause);
  // The peer has asked again for the responses to a READ, from this PSN on.
  void OnResponsesLost(wire::Psn psn);
  Drop OnLegPacket(Time now, const wire::Packet& packet);
  void OnCnp(Time now) { pacer_.OnCnp(now); }

  // Returns whether packets on the leg are unanswered, and so may be what keeps others back.
  bool has_unanswered_packets() const { return leg_.sender() != nullptr && !leg_.sender()->idle(); }
  bool has_lately_lost_packets() const { return now_ < lossy_until_; }
  // The leg has had no status for SilenceTime, and takes no packets until it has one.
  bool leg_is_suspended() const { return leg_is_suspended_; }

  Time deadline() const;
  // Returns true if the requester should send a probe.
  bool OnTimer(Time now);

 private:
  Peer& peer() const { return *peer_; }
  bool sends_singly() const;
  uint32_t Quota(uint32_t wanted, uint32_t in_flight);
  Allowance AllowOnLeg(uint32_t packets, uint32_t budget);
  void OnStatus(const wire::Packet& status);
  void OnAnswer();
  void OnSilence();
  void ProbeLeg();
  uint32_t standard_in_flight() const { return static_cast<uint32_t>(sent_end_ - counted_from_); }
  uint32_t leg_in_flight() const;
  void UpdateShare();

  Time silence_deadline() const;
  Time requests_unanswered_since() const;
  Time leg_unanswered_since() const;
  Time ProbeDeadline(Time unanswered_since) const;

  QueuePair& qp_;
  std::shared_ptr<Peer> peer_;
  std::optional<SharedWindow::Share> share_;
  bulk::Leg leg_;
  CongestionWindow window_;
  Pacer pacer_;
  RoundTrip round_trip_;
  Time now_{};

  // These follow the requester's PSNs. unacked_ <= counted_from_ <= sent_end_.
  wire::Psn unacked_;
  wire::Psn counted_from_;  // The requests from here on count against the shared window.
  wire::Psn sent_end_;
  wire::Psn standard_end_;  // One past the last that was sent as a standard packet.
  wire::Psn resent_end_;    // One past the last that has been sent twice, or will be.
  // The peer's RC layer has discarded a request that the leg delivered, so it has sent a NAK.
  bool nak_is_due_ = false;

  // The peer's last duplicate READ request, and the one that began its last retry.
  wire::Psn last_duplicate_{INT64_MAX};
  wire::Psn retried_from_{-1};

  // One standard request at a time is timed, and none that a probe or timeout repeats (Karn's
  // rule).
  wire::Psn timed_psn_;
  Time timed_since_ = kNever;
  Time requests_active_at_{};  // The probe timer for requests runs from here.
  Time silent_since_{};
  Time lossy_until_{};
  uint8_t probes_ = 0;  // The probes since the RTT was last confirmed.

  bool met_silence_ = false;  // This lasts until the peer answers.
  bool retrying_ = false;     // From a timeout or an RNR backoff, until a request is acknowledged.
  bool leg_is_suspended_ = false;
  bool wants_leg_ = false;  // This turn has had packets for the leg, which is not open.
};

}  // namespace verbsd::roce
