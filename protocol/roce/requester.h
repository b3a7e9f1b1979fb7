#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include <absl/functional/function_ref.h>
#include <boost/circular_buffer.hpp>

#include "protocol/roce/base/queue_pair.h"
#include "protocol/roce/bulk/leg.h"
#include "protocol/roce/congestion/loss_window.h"
#include "protocol/roce/congestion/path_window.h"
#include "protocol/roce/congestion/round_trip.h"
#include "protocol/wire/psn.h"

namespace verbsd::roce {

// The half of an RC QP that sends its requests, and goes back to the first that was not
// acknowledged when something is lost (IBTA 9.7.6).
class Requester {
 public:
  // The most work requests that one QP has under way.
  static constexpr uint32_t kMostRequests = LossWindow::kMost;
  // Nothing paces the responses to a READ, so a long one is asked for this many packets at a time.
  static constexpr uint32_t kReadChunk = 64;
  // The shortest ACK timeout (17 ms). A peer made of software can be off its core for nearly that.
  static constexpr uint8_t kMinTimeout = 12;

  Requester(QueuePair& qp, bulk::Leg& leg) : qp_(qp), leg_(leg) {}

  void Start(wire::Psn first_psn);
  // Takes up a new path.
  void JoinPath();
  void Stop(absl::FunctionRef<void(const verbs::SendRequest&)> flush);

  uint32_t Transmit(Time now, uint32_t budget);
  void JumpQueue(uint32_t packets) { share_->JumpQueue(packets); }
  void OnResponse(Time now, const wire::Packet& packet);
  // Sends again what the leg has lost, if it still can.
  void Resend(const bulk::Sender::Run& lost);
  // For a packet that the leg cannot deliver yet. True if its payload has been placed.
  bool PlaceEarly(const wire::Packet& packet);
  // The leg's status says that the requests before this are carried out. Unlike an ACK, it may pass
  // their responses.
  void OnCarriedOut(Time now, uint32_t before_psn);
  // The leg is bringing responses, and going back would only put repeats in their way.
  void PutOffTimeout(Time now) { last_progress_ = now; }
  // Ends a run of responses: places their data.
  void EndReceiveBatch();

  Time deadline() const;
  void OnTimer(Time now);

  // Whether the request that it would go on with takes one of the peer's receives.
  bool NextTakesReceive();

  bool idle() const { return works_.empty(); }
  wire::Psn next_psn() const { return next_; }

 private:
  // A request in progress, and the PSNs that are its own.
  struct Work {
    verbs::SendRequest request;
    wire::Psn first;
    wire::Psn end;
    uint64_t reads_before = 0;  // Counts READ chunks and atomics.
    bool executed = false;      // A local operation happens once, however often we go back.

    uint64_t ReadsBefore(wire::Psn psn) const;
  };

  Work* NextWork();
  uint32_t Issue(Work& work, uint32_t budget);
  bulk::Sender* LegFor(const Work& work);
  bool FitsOnLeg(const verbs::SendRequest& request) const;
  uint32_t Room(uint32_t budget);
  uint32_t Send(Work& work, wire::Psn psn, uint32_t count, bulk::Sender* leg);
  uint32_t SendReadOrAtomic(Work& work, wire::Psn psn, bulk::Sender* leg);

  void OnAcknowledge(wire::Psn psn, const wire::Aeth& aeth);
  void OnRnrNak(const wire::Aeth& aeth);
  void OnData(const wire::Packet& packet);
  bool AcknowledgeBefore(wire::Psn psn);
  void CatchUp();
  void Advance(wire::Psn psn);
  void Retire();
  void Probe();
  void Retry();
  void GoBack();
  void FailOldest(ibv_wc_status status, const char* why);
  void UpdateShare() { share_->Hold(held()); }

  uint32_t in_flight() const { return static_cast<uint32_t>(next_ - unacked_); }
  uint32_t held() const { return static_cast<uint32_t>(next_ - std::max(unacked_, written_off_)); }
  Work& WorkAt(wire::Psn psn);
  Time ack_deadline() const;
  Time stall_deadline() const;
  Time probe_deadline() const;

  QueuePair& qp_;
  bulk::Leg& leg_;
  boost::circular_buffer<Work> works_;
  size_t cursor_ = 0;  // The work that `next_` is in.

  // unacked_ <= next_ <= unsent_ <= unassigned_
  wire::Psn unacked_;
  wire::Psn next_;
  wire::Psn unsent_;
  wire::Psn unassigned_;
  uint64_t reads_assigned_ = 0;
  wire::Psn leg_end_;       // After the last that went on the leg.
  wire::Psn standard_end_;  // After the last that did not.
  wire::Psn carried_out_;

  Time now_{};
  Time last_progress_{};
  Time rnr_until_ = kNever;
  uint8_t retries_ = 0;
  uint8_t rnr_retries_ = 0;
  bool went_back_ = false;  // To `unacked_`: more news of that gap is old news.
  // Its peer has gone quiet. Until it hears again it sends one packet at a time, which is enough to
  // draw an answer, and leaves the path's window to the QPs whose peers are alive.
  bool stalled_ = false;
  wire::Psn written_off_;  // Packets before this no longer count against that window.
  Time held_since_{};
  bool unflushed_ = false;
  std::optional<PathWindow::Share> share_;
  LossWindow window_;

  // One packet at a time is timed, and none that was sent twice (Karn's rule).
  RoundTrip round_trip_;
  wire::Psn timed_;
  Time timed_since_ = kNever;
  Time quiet_since_{};
  uint8_t probes_ = 0;  // Since the last sample.
};

}  // namespace verbsd::roce
