#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <absl/functional/function_ref.h>
#include <boost/circular_buffer.hpp>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/path.h"
#include "protocol/wire/identifiers.h"

namespace verbsd::roce {

// The requester of an RC QP: it generates requests (IBTA 9.7.3), validates responses (IBTA 9.7.6),
// and retransmits from the oldest unacknowledged PSN after a loss (go-back-N). Its Path decides how
// much it may send.
class Requester {
 public:
  static constexpr uint32_t kMaxWqes = CongestionWindow::kMaxStandard;
  // The minimum Local ACK Timeout (IBTA C9-140) is 17 ms, as a software peer can be descheduled.
  static constexpr uint8_t kMinTimeout = 12;

  Requester(QueuePair& qp, Path& path) : qp_(qp), path_(path) {}

  void Start(wire::Psn first_psn);
  void Stop(absl::FunctionRef<void(const verbs::SendRequest&)> flush);

  uint32_t Transmit(Time now, uint32_t budget);
  void OnResponse(Time now, const wire::Packet& packet);
  // Rebuilds packets that the bulk leg has lost, unless their WQE has completed or failed.
  void Retransmit(const bulk::Sender::LostRange& lost, const Allowance& allowance);
  void Probe();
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

  // Returns the WR that Transmit would send next, or null.
  const verbs::SendRequest* NextRequest();
  // Returns whether a train is the next responses to the oldest WQE, and does not end it.
  bool Expects(const wire::Packet& train) const;

  // Returns nothing unless a request has been sent and is not yet acknowledged.
  std::optional<Evidence> DescribeWait(Time now) const;

  bool idle() const { return wqes_.empty(); }
  wire::Psn unacked_psn() const { return unacked_; }
  wire::Psn next_psn() const { return next_; }

 private:
  // A send WQE in progress, which owns the PSNs [first, end).
  struct Wqe {
    verbs::SendRequest request;
    wire::Psn first;
    wire::Psn end;
    bool executed = false;  // A bind or invalidate is not repeated by a retry.
  };

  Wqe* NextWqe();
  bool FetchWqe();
  uint32_t Issue(PacketWriter& writer, Wqe& wqe, uint32_t budget);
  Path::Demand DemandOf(const Wqe& wqe) const;
  uint32_t Send(PacketWriter writer, Wqe& wqe, wire::Psn psn, const Allowance& allowance);
  uint32_t SendReadOrAtomic(PacketWriter& writer, Wqe& wqe, wire::Psn psn,
                            const Allowance& allowance);

  void OnAcknowledge(wire::Psn psn, const wire::Aeth& aeth);
  void OnStaleResponse(wire::Psn psn, const wire::Packet& packet);
  void OnRnrNak(const wire::Aeth& aeth);
  void OnReadOrAtomicResponse(const wire::Packet& packet);
  bool AcknowledgeBefore(wire::Psn psn);
  void AcknowledgeExecuted();
  void AdvanceUnacked(wire::Psn psn);
  void CompleteFinished();
  void Retry(Path::Rewind cause);
  void RewindToUnacked(Path::Rewind cause);
  void FailOldest(ibv_wc_status status, const verbs::Explanation& explanation);

  uint32_t in_flight() const { return static_cast<uint32_t>(next_ - unacked_); }
  bool awaits_ack() const;
  size_t ReadsBefore(wire::Psn psn) const;
  Wqe& WqeAt(wire::Psn psn);

  QueuePair& qp_;
  Path& path_;
  boost::circular_buffer<Wqe> wqes_;
  size_t cursor_ = 0;  // The index of the WQE that contains `next_`.

  // unacked_ <= next_ <= unsent_ <= unassigned_. IBTA 9.7.6.1.1 describes the first three.
  wire::Psn unacked_;     // The oldest unacknowledged PSN.
  wire::Psn next_;        // The next PSN to send or retransmit.
  wire::Psn unsent_;      // One past the maximum forward progress.
  wire::Psn unassigned_;  // The first PSN of the next WQE to be fetched.
  wire::Psn peer_executed_psn_;
  // The end of the PSNs of each READ or atomic request that has been sent and is not yet answered.
  boost::circular_buffer<wire::Psn> read_ends_;

  Time now_{};
  Time ack_timer_start_{};
  Time rnr_until_ = kNever;
  Time rnr_since_ = kNever;  // When the first RNR NAK for `unacked_` came.
  Time waiting_since_{};     // When the peer last acknowledged anything, or sent an RNR NAK.
  std::optional<uint32_t> longest_acknowledged_;  // The payload of one packet.
  bool peer_expects_other_psn_ = false;
  uint8_t retries_ = 0;
  uint8_t rnr_retries_ = 0;
  bool retransmitting_ = false;  // NAKs for `unacked_` are ignored until it is acknowledged.
  bool unflushed_ = false;
  std::vector<verbs::SendRequest> finished_;  // These complete once memory has been flushed.
};

}  // namespace verbsd::roce
