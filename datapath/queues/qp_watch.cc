#include "datapath/queues/qp_watch.h"

#include "datapath/incident/causes.h"
#include "datapath/queues/qp.h"
#include "protocol/verbs/names.h"

namespace verbsd::datapath {
namespace {

constexpr Duration kCheckInterval = std::chrono::seconds(1);
// Trouble that goes on is reported again after this many checks.
constexpr uint32_t kChecksBetweenReports = 60;

}  // namespace

Incident QpWatch::NewIncident(Incident::Kind kind, std::string event) const {
  return {.kind = kind,
          .process = qp_.context().client(),
          .peer = qp_.ends().peer,
          .subject = qp_.Name(),
          .event = std::move(event)};
}

void QpWatch::Investigate(Inquiry::Purpose purpose, Incident incident, const Evidence& evidence) {
  Inquiry inquiry{purpose, std::move(incident), evidence, qp_.local_address()};
  if (purpose == Inquiry::Purpose::kExplain) {
    inquiry.qp = qp_.spec().number;
    cause_ = evidence.evident.value_or(Cause::kUnanswered);
  }
  qp_.context().incidents().Investigate(inquiry);
}

// The state machine knows nothing of the faults or the memory around it.
verbs::Observation QpWatch::Observe(Time now) {
  verbs::Observation observation = qp_.state_machine().Observe(now);
  std::optional<Evidence>& waiting = observation.waiting;
  if (qp_.context().is_stalled() && !qp_.context().is_closed() && !was_idle_) {
    waiting = {.evident = Cause::kStalledMemory};
  }
  if (waiting && qp_.faults() != nullptr) qp_.faults()->AddTo(*waiting);
  return observation;
}

void QpWatch::OnFailure(ibv_wc_status status, const verbs::Explanation& explanation) {
  last_error_ = status;
  Incident incident = NewIncident(Incident::Kind::kQp, verbs::StatusName(status));
  if (explanation.cause == Cause::kUnanswered) {
    const Evidence evidence = Observe(qp_.context().loop().now()).waiting.value_or(Evidence{});
    return Investigate(Inquiry::Purpose::kExplain, std::move(incident), evidence);
  }
  const bool is_injected = std::string_view(explanation.why) == verbs::kInjectedFault;
  incident.cause = explanation.cause.value_or(is_injected ? Cause::kInjected : CauseOf(status));
  incident.finding = explanation.why;
  if (explanation.is_after_close) incident.severity = Severity::kInfo;
  cause_ = incident.cause;
  qp_.context().incidents().File(std::move(incident));
}

void QpWatch::OnRetrying() {
  if (const auto evidence = Observe(qp_.context().loop().now()).waiting) {
    Investigate(Inquiry::Purpose::kPrepare, NewIncident(Incident::Kind::kQp, ""), *evidence);
  }
}

// The path's MTU is for the requester to judge, since only it knows what is missing.
void QpWatch::OnPeerRepeating() {
  Investigate(Inquiry::Purpose::kConfirmOneWay,
              NewIncident(Incident::Kind::kLoss, "the peer repeats what has been acknowledged"),
              {.since = qp_.context().loop().now(), .hears_peer = true});
}

void QpWatch::OnDrop(const wire::IpAddress& sender, PortCounter reason, uint32_t packets) {
  drops_ += packets;
  if (reason != PortCounter::kOutOfBuffer) return;
  unreceived_ += packets;
  starved_sender_ = sender;
}

void QpWatch::Arm(Time now) { qp_.context().loop().timers().ArmBy(*this, now + kCheckInterval); }

void QpWatch::OnExpiry(Time now) {
  constexpr Duration kLongWait = std::chrono::milliseconds(200);
  const verbs::Observation observation = Observe(now);
  CheckProgress(now, observation);
  CheckLoss(observation.waiting && now - observation.waiting->since > kLongWait);
  CheckReceives();
  if (observation.waiting || !was_idle_) Arm(now);
}

void QpWatch::Finish() {
  if (is_stalled()) --qp_.context().incidents().stalled_qps();
  const bool was_waiting = std::exchange(still_checks_, 0) != 0;
  qp_.state_machine().UpdateCounters();
  CheckLoss(was_waiting || last_error_);
  CheckReceives();
}

void QpWatch::CheckProgress(Time now, const verbs::Observation& observation) {
  const uint64_t progress = observation.progress + completed_requests_;
  if (std::exchange(progress_, progress) != progress || !observation.waiting ||
      qp_.state_machine().state() == IBV_QPS_ERR) {
    return EndStall();
  }
  if (++still_checks_ == kChecksUntilStalled) ++qp_.context().incidents().stalled_qps();
  if (still_checks_ % kChecksBetweenReports != kChecksUntilStalled) return;

  Incident incident = NewIncident(Incident::Kind::kStall, "");
  const Duration waited = std::max(OldestAge(now), still_checks_ * kCheckInterval);
  absl::StrAppend(&incident.subject, " has been stalled for ", waited / std::chrono::seconds(1),
                  " s");
  Investigate(Inquiry::Purpose::kExplain, std::move(incident), *observation.waiting);
}

void QpWatch::EndStall() {
  if (is_stalled()) {
    --qp_.context().incidents().stalled_qps();
    if (!last_error_) cause_.reset();
  }
  still_checks_ = 0;
}

// What is retransmitted after an RNR NAK, or to a peer that is silent, shows nothing of the path.
void QpWatch::CheckLoss(bool is_waiting) {
  constexpr uint64_t kEnoughPackets = 500, kWorryingPercent = 5;
  using enum PortCounter;
  const verbs::QpCounters& counters = qp_.state_machine().own_counters();
  const LossSample sample{counters[kTcpOutSegs] != 0 ? counters[kTcpOutSegs] : counters[kSentPkts],
                          counters.retransmissions(), counters[kDropStaleResponse],
                          counters[kRnrNakRetryErr]};
  const uint64_t sent = sample.sent - loss_sample_.sent;
  const uint64_t resent = sample.resent - loss_sample_.resent;
  // A packet that is answered twice was only late.
  const uint64_t lost = resent - std::min(resent, sample.needless - loss_sample_.needless);
  const bool is_misleading = is_waiting || sample.rnr_naks != loss_sample_.rnr_naks;
  if (!is_misleading && sent < kEnoughPackets) return;
  loss_sample_ = sample;
  if (is_misleading || 100 * lost <= kWorryingPercent * sent) return;

  Incident incident = NewIncident(Incident::Kind::kLoss, "");
  incident.cause = Cause::kLoss;
  absl::StrAppend(&incident.subject, " has retransmitted ", resent, " of its last ", sent,
                  " packets");
  if (qp_.faults() != nullptr)
    incident.remedy = "it has injected faults: see `verbsctl fault list`";
  qp_.context().incidents().File(std::move(incident));
}

// A busy receiver often runs out for a moment. That costs RC a retry, but UC and UD the message.
void QpWatch::CheckReceives() {
  constexpr uint64_t kNotableMessages = 8;
  const uint64_t unreceived = std::exchange(unreceived_, 0);
  const uint64_t receives = qp_.state_machine().own_counters()[PortCounter::kRdmaRecvs];
  const bool has_received = std::exchange(receives_, receives) != receives;
  starved_checks_ = unreceived == 0 || has_received ? 0 : starved_checks_ + 1;
  if (unreceived == 0) return;

  const bool loses_them = !qp_.state_machine().is_reliable();
  const bool is_warning = starved_checks_ % kChecksBetweenReports == kChecksUntilStalled ||
                          (loses_them && receives == 0);
  if (!is_warning && (!loses_them || unreceived < kNotableMessages)) return;
  qp_.context().incidents().File(
      {.kind = Incident::Kind::kDrops,
       .cause = Cause::kNoReceives,
       .severity = is_warning ? Severity::kWarning : Severity::kInfo,
       .process = qp_.context().client(),
       .peer = starved_sender_,
       .subject = DropSubject(unreceived, starved_sender_, qp_.spec().number),
       .event = std::string(NameOf(PortCounter::kOutOfBuffer))});
}

}  // namespace verbsd::datapath
