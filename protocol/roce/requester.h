#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include <absl/functional/function_ref.h>
#include <boost/circular_buffer.hpp>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/leg.h"
#include "protocol/roce/congestion/loss_window.h"
#include "protocol/roce/congestion/path_window.h"
#include "protocol/roce/congestion/round_trip.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce {

// The requester of an RC QP: it generates requests (IBTA 9.7.3), validates responses (IBTA 9.7.6),
// and retransmits from the oldest unacknowledged PSN after a loss (go-back-N).
class Requester {
 public:
  static constexpr uint32_t kMaxWqes = LossWindow::kMax;
  // Departure from IBTA 9.4.4: a long READ becomes several READ requests of this many response
  // packets, because nothing else paces the responses. Each counts against max_rd_atomic.
  static constexpr uint32_t kReadChunk = 64;
  // The minimum Local ACK Timeout (IBTA C9-140) is 17 ms, as a software peer can be descheduled.
  static constexpr uint8_t kMinTimeout = 12;

  Requester(QueuePair& qp, bulk::Leg& leg) : qp_(qp), leg_(leg) {}

  void Start(wire::Psn first_psn);
  void OnPathChanged();
  void Stop(absl::FunctionRef<void(const verbs::SendRequest&)> flush);

  uint32_t Transmit(Time now, uint32_t budget);
  void BypassSharedWindow(uint32_t packets) { share_->BypassSharedWindow(packets); }
  void OnResponse(Time now, const wire::Packet& packet);
  // Rebuilds packets that the bulk leg has lost, unless their WQE has completed or failed.
  void Retransmit(const bulk::Sender::LostRange& lost);
  // Returns true if it placed the payload of a READ response that the leg received out of order.
  bool PlaceOutOfOrder(const wire::Packet& packet);
  // A bulk leg status reports that the peer has executed the requests before this PSN. Unlike an
  // ACK, a status may overtake their responses, so it implies no NAK.
  void OnPeerExecuted(Time now, uint32_t before_psn);
  // While responses arrive on the leg, a timeout would only queue duplicates behind them.
  void RestartAckTimer(Time now) { ack_timer_start_ = now; }
  // Flushes the data of the responses so far to memory, and completes the WRs that waited for that.
  void EndReceiveBatch();

  Time deadline() const;
  void OnTimer(Time now);
  void ReleaseSharedWindow();

  // Returns the WR that Transmit would send next, or null.
  const verbs::SendRequest* NextRequest();
  // Returns whether a train is the next responses to the oldest WQE, and does not end it.
  bool Expects(const wire::Packet& train) const;

  bool idle() const { return wqes_.empty(); }
  wire::Psn unacked_psn() const { return unacked_; }
  wire::Psn next_psn() const { return next_; }

 private:
  // A send WQE in progress, which owns the PSNs [first, end).
  struct Wqe {
    verbs::SendRequest request;
    wire::Psn first;
    wire::Psn end;
    uint64_t reads_before = 0;  // The READ chunks and atomics of all earlier WQEs.
    bool executed = false;      // A bind or invalidate is not repeated by a retry.

    uint64_t ReadsBefore(wire::Psn psn) const;
  };

  Wqe* NextWqe();
  uint32_t Issue(PacketWriter& writer, Wqe& wqe, uint32_t budget);
  bulk::Sender* LegFor(const Wqe& wqe);
  bool FitsOnLeg(const verbs::SendRequest& request) const;
  uint32_t SendQuota(uint32_t budget);
  uint32_t Send(PacketWriter writer, Wqe& wqe, wire::Psn psn, uint32_t count, bulk::Sender* leg);
  uint32_t SendReadOrAtomic(PacketWriter& writer, Wqe& wqe, wire::Psn psn, bulk::Sender* leg);

  void OnAcknowledge(wire::Psn psn, const wire::Aeth& aeth);
  void OnRnrNak(const wire::Aeth& aeth);
  void OnReadOrAtomicResponse(const wire::Packet& packet);
  bool AcknowledgeBefore(wire::Psn psn);
  void AcknowledgeExecuted();
  void AdvanceUnacked(wire::Psn psn);
  void CompleteFinished();
  void Probe();
  void Retry();
  void RewindToUnacked();
  void FailOldest(ibv_wc_status status, const char* why);
  void UpdateShare() { share_->Hold(share_used()); }

  uint32_t in_flight() const { return static_cast<uint32_t>(next_ - unacked_); }
  uint32_t share_used() const {
    return static_cast<uint32_t>(next_ - std::max(unacked_, window_released_psn_));
  }
  Wqe& WqeAt(wire::Psn psn);
  Time ack_deadline() const;
  Time stall_deadline() const;
  Time probe_deadline() const;

  QueuePair& qp_;
  bulk::Leg& leg_;
  boost::circular_buffer<Wqe> wqes_;
  size_t cursor_ = 0;  // The index of the WQE that contains `next_`.

  // unacked_ <= next_ <= unsent_ <= unassigned_. IBTA 9.7.6.1.1 describes the first three.
  wire::Psn unacked_;     // The oldest unacknowledged PSN.
  wire::Psn next_;        // The next PSN to send or retransmit.
  wire::Psn unsent_;      // One past the maximum forward progress.
  wire::Psn unassigned_;  // The first PSN of the next WQE to be fetched.
  uint64_t reads_assigned_ = 0;
  wire::Psn leg_end_;       // One past the last PSN sent on the bulk leg.
  wire::Psn standard_end_;  // One past the last PSN sent as a standard packet.
  wire::Psn peer_executed_psn_;
  bool wants_leg_ = false;  // This turn has had a WQE for the leg, which is not open.

  Time now_{};
  Time ack_timer_start_{};
  Time rnr_until_ = kNever;
  Time rnr_since_ = kNever;  // When the first RNR NAK for `unacked_` came.
  uint8_t retries_ = 0;
  uint8_t rnr_retries_ = 0;
  bool retransmitting_ = false;  // NAKs for `unacked_` are ignored until it is acknowledged.
  // The peer has been silent for StallTime, or keeps sending RNR NAKs. Until it acknowledges more,
  // the QP sends one packet at a time, and leaves the shared window to other QPs.
  bool stalled_ = false;
  wire::Psn window_released_psn_;  // Earlier packets do not count against the shared window.
  Time stall_timer_start_{};
  bool unflushed_ = false;
  std::vector<verbs::SendRequest> finished_;  // These complete once memory has been flushed.
  std::optional<PathWindow::Share> share_;
  LossWindow loss_window_;

  // One packet at a time is timed, and none that was sent twice (Karn's rule).
  RoundTrip round_trip_;
  wire::Psn timed_psn_;
  Time timed_since_ = kNever;
  Time probe_timer_start_{};
  uint8_t probes_ = 0;  // The probes since the last RTT sample.
};

}  // namespace verbsd::roce
