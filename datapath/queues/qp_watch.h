#pragma once

#include <optional>

#include "datapath/incident/incident.h"
#include "datapath/os/timer_wheel.h"
#include "protocol/verbs/queue_pair.h"

namespace verbsd::datapath {

class Qp;

// Reports what goes wrong with one QP. A failure is reported as it happens. Stalls, loss and a lack
// of receives show only over time, so it looks for those once a second, while the QP is in use.
class QpWatch final : public Timer {
 public:
  explicit QpWatch(Qp& qp) : qp_(qp) {}

  // This must follow whatever the QP does.
  void AfterActivity(Time now, uint32_t released, bool is_idle) {
    if (released != released_ || was_idle_) oldest_since_ = now;
    completed_requests_ += released - std::exchange(released_, released);
    was_idle_ = is_idle;
    if (!is_linked()) Arm(now);
  }
  void OnFailure(ibv_wc_status status, const verbs::Explanation& explanation);
  void OnRetrying();
  void OnPeerRepeating();
  void OnDrop(const wire::IpAddress& sender, PortCounter reason, uint32_t packets);
  // The QP is about to be destroyed, and may not have lasted until a check.
  void Finish();
  // The stall may have ended while the inquiry ran.
  void OnCauseFound(Cause cause) {
    if (cause_ == Cause::kUnanswered) cause_ = cause;
  }

  // Returns how long the oldest WR has been at the head of the send queue.
  Duration OldestAge(Time now) const { return was_idle_ ? Duration{} : now - oldest_since_; }
  uint64_t completed_requests() const { return completed_requests_; }
  uint64_t drops() const { return drops_; }
  bool is_stalled() const { return still_checks_ >= kChecksUntilStalled; }
  std::optional<ibv_wc_status> last_error() const { return last_error_; }
  // This is the cause of the stall, or else of the last error.
  std::optional<Cause> cause() const { return cause_; }

 private:
  static constexpr uint32_t kChecksUntilStalled = 3;

  void Arm(Time now);
  void OnExpiry(Time now) override;
  verbs::Observation Observe(Time now);
  void CheckProgress(Time now, const verbs::Observation& observation);
  void EndStall();
  void CheckLoss(bool is_waiting);
  void CheckReceives();
  Incident NewIncident(Incident::Kind kind, std::string event) const;
  void Investigate(Inquiry::Purpose purpose, Incident incident, const Evidence& evidence);

  Qp& qp_;
  uint32_t released_ = 0;
  bool was_idle_ = true;
  Time oldest_since_{};
  uint64_t completed_requests_ = 0;
  uint64_t drops_ = 0;
  std::optional<ibv_wc_status> last_error_;
  std::optional<Cause> cause_;

  uint64_t progress_ = 0;
  uint32_t still_checks_ = 0;  // The consecutive checks that have found no progress.

  // The counters when the loss was last judged.
  struct LossSample {
    uint64_t sent = 0, resent = 0, needless = 0, rnr_naks = 0;
  } loss_sample_;

  uint64_t unreceived_ = 0;  // The messages since the last check that have found no receive.
  uint64_t receives_ = 0;
  uint32_t starved_checks_ = 0;
  wire::IpAddress starved_sender_;
};

}  // namespace verbsd::datapath
