#include "protocol/roce/path.h"

#include <algorithm>

#include "protocol/assert.h"

namespace verbsd::roce {
namespace {

// After this long without a status, the leg leaves recovery to RC's timeout.
constexpr Duration kLegPatience = std::chrono::seconds(10);

constexpr Duration kLossMemory = std::chrono::seconds(10);

// A smaller grant is raised to this, so that the leg always makes progress.
constexpr uint32_t kMinGrant = 2;

// Packets that are lost this many times running may be lost to GSO, and not by chance.
constexpr uint8_t kSuspiciousAttempts = 6;

}  // namespace

void Path::Connect() {
  Close();
  peer_ = qp_.peer();
  share_.emplace(peer().window, qp_.port().worker(), qp_);
  leg_.Connect();
  window_ = {};
  pacer_ = {};
  round_trip_ = {};
  probes_ = 0;
}

void Path::OnPeerChanged() {
  if (!share_) return;
  share_.reset();
  peer_ = qp_.peer();
  share_.emplace(peer().window, qp_.port().worker(), qp_);
  UpdateShare();
}

void Path::Close() {
  leg_.Close();
  share_.reset();
  StartRequests(sent_end_);
  met_silence_ = retrying_ = leg_is_suspended_ = false;
}

void Path::StartRequests(wire::Psn first_psn) {
  unacked_ = counted_from_ = sent_end_ = first_psn;
  standard_end_ = resent_end_ = first_psn;
  nak_is_due_ = false;
  timed_since_ = kNever;
}

// Sending.

uint32_t Path::BeginTurn(Time now, uint32_t budget) {
  now_ = now;
  if (silence_deadline() == kNever && !leg_is_suspended_) silent_since_ = now;
  // The peer has answered a standard packet, so the leg may work again.
  if (leg_is_suspended_ &&
      silent_since_ - leg_.sender()->last_sent() >= round_trip_.SilenceTime()) {
    ProbeLeg();
  }
  return pacer_.Allow(now, budget);
}

// What was lost has left the network, so only the congestion window can keep its repair back.
uint32_t Path::Repair(uint32_t budget, bulk::Sender::Retransmit retransmit) {
  bulk::Sender* leg = leg_.sender();
  if (leg == nullptr) return 0;
  const uint32_t room = window_.selective() - std::min(window_.selective(), leg->in_flight());
  return leg->RetransmitLost(now_, std::min(budget, room), retransmit);
}

// Go-back-N retransmits no more than was lost if a packet is alone, so that needs no leg. A
// timeout shows that the leg has failed to deliver, so the retry does without it.
Allowance Path::AllowRequests(const Demand& demand, uint32_t budget) {
  if (!demand.is_alone && !leg_is_suspended_ && !retrying_) {
    if (leg_.sender() == nullptr) {
      wants_leg_ = true;
    } else if (demand.fits_leg) {
      return AllowOnLeg(demand.packets, budget);
    } else if (unacked_ != sent_end_) {
      return {};  // A standard packet could overtake those on the leg.
    }
  }
  const uint32_t window = window_.standard();
  const uint32_t burst = std::min(budget, window_.burst());
  const auto in_flight = static_cast<uint32_t>(sent_end_ - unacked_);
  if (in_flight >= window) return {};
  peer().window.ExpireGrant(now_);
  return {Quota(std::min(burst, window - in_flight), standard_in_flight())};
}

// A standard requester has counted the responses against its own windows.
Allowance Path::AllowResponses(bool on_leg, uint32_t packets, uint32_t budget) {
  if (!on_leg || leg_.sender() == nullptr) return {budget};
  return leg_is_suspended_ ? Allowance{} : AllowOnLeg(packets, budget);
}

Allowance Path::AllowOnLeg(uint32_t packets, uint32_t budget) {
  bulk::Sender& leg = *leg_.sender();
  const uint32_t in_flight = leg.in_flight();
  if (in_flight >= window_.selective() || leg.span_left() == 0) return {};
  uint32_t quota = std::min(window_.selective() - in_flight, leg.span_left());
  // Asking for more than the budget shows whether the window will be full after this turn.
  quota = in_flight < window_.in_transit() && !sends_singly()
              ? std::min(quota, window_.in_transit() - in_flight)
              : Quota(std::min(quota, budget + 1), in_flight);
  if (quota == 0) return {};
  // Each part of a message needs a read of memory, so a small quota is left to grow.
  if (quota < std::min(packets, budget) && 4 * quota < in_flight && leg.awaits_status()) {
    return {};
  }
  leg.Permit(quota, std::min(window_.selective(), peer().window.capacity()));
  return {std::min(quota, budget), &leg};
}

bool Path::sends_singly() const {
  return met_silence_ || retrying_ || peer().is_silent.load(std::memory_order_relaxed);
}

// Departure from IBTA 9.7.7.2: end-to-end credits are ignored, and RNR NAKs cover a lack of
// receives. The congestion window and the shared window limit the QP instead.
uint32_t Path::Quota(uint32_t wanted, uint32_t in_flight) {
  if (sends_singly()) {
    if (in_flight > 0) return 0;
    wanted = 1;
  }
  UpdateShare();
  return std::min(wanted, share_->Request(wanted));
}

uint32_t Path::ReadSize(const Allowance& allowance) const {
  if (allowance.leg != nullptr) return kMaxReadPackets;
  return std::min(qp_.attributes().max_rd_atomic > 1 ? window_.burst() : window_.standard(),
                  kMaxReadPackets);
}

void Path::OnRequestsSent(const Allowance& allowance, wire::Psn first, wire::Psn end,
                          uint32_t packets) {
  VERBSD_ASSERT(first == sent_end_);
  // The leg has room for packets without end, even if RC discards them all.
  if (allowance.leg == nullptr || first == unacked_) requests_active_at_ = now_;
  sent_end_ = end;
  if (allowance.leg != nullptr) {
    counted_from_ = end;  // The leg counts its own packets.
    return;
  }
  standard_end_ = end;
  if (timed_since_ == kNever && !retrying_) {
    timed_psn_ = first + packets - 1;
    timed_since_ = now_;
  }
}

void Path::EndTurn(uint32_t sent) {
  pacer_.OnSent(now_, sent);
  if (!share_) return;
  if (std::exchange(wants_leg_, false)) leg_.Offer(now_);
  UpdateShare();
  share_->EndTurn();
}

void Path::ReleaseSharedWindow() {
  if (!share_) return;
  counted_from_ = sent_end_;
  share_->Hold(0);
  share_->EndTurn();
}

uint32_t Path::leg_in_flight() const {
  return leg_.sender() != nullptr && !leg_is_suspended_ ? leg_.sender()->in_flight() : 0;
}

void Path::UpdateShare() {
  const uint32_t on_leg = leg_in_flight();
  share_->Hold(standard_in_flight() + on_leg - std::min(on_leg, window_.in_transit()));
}

// Hearing from the peer.

void Path::OnAcknowledged(Time now, wire::Psn before_psn) {
  now_ = requests_active_at_ = now;
  if (before_psn > timed_psn_ && timed_since_ != kNever) {
    // After a NAK the peer has discarded the first transmission, unless the network reorders. Then
    // the sample would be too short, so it may not lower the minimum.
    const Duration sample = now - std::exchange(timed_since_, kNever);
    if (timed_psn_ >= resent_end_ || sample >= round_trip_.min()) round_trip_.Add(sample);
    probes_ = 0;
  }
  const bool was_standard = unacked_ < standard_end_;
  if (was_standard) window_.OnAcknowledged(static_cast<uint32_t>(before_psn - unacked_));
  retrying_ = false;
  unacked_ = before_psn;
  counted_from_ = std::max(counted_from_, before_psn);
  sent_end_ = std::max(sent_end_, before_psn);
  OnAnswer();
  if (was_standard) UpdateShare();
}

void Path::OnAnswer() {
  silent_since_ = now_;
  met_silence_ = false;
  if (peer().is_silent.load(std::memory_order_relaxed)) peer().is_silent = false;
}

// A NAK shows that the probes before it were not spurious, so their backoff ends.
void Path::OnRewind(Rewind cause) {
  resent_end_ = std::max(resent_end_, sent_end_);
  retrying_ |= cause == Rewind::kTimeout || cause == Rewind::kRnrBackoff;
  if (cause == Rewind::kTimeout) {
    peer().gso.Withdraw();
  } else {
    probes_ = 0;
  }
  if (cause == Rewind::kNak || cause == Rewind::kTimeout) {
    round_trip_.OnLoss();
    // The leg tells the window of its own losses.
    if (leg_.sender() == nullptr || leg_is_suspended_) window_.OnGoBackN(round_trip_);
  }
  counted_from_ = sent_end_ = unacked_;
  standard_end_ = std::min(standard_end_, unacked_);
  timed_since_ = kNever;
  UpdateShare();
}

// If two retries running go back to the same response, it may be GSO that loses it.
void Path::OnResponsesLost(wire::Psn psn) {
  const bool goes_back = psn <= std::exchange(last_duplicate_, psn);
  if (goes_back && std::exchange(retried_from_, psn) == psn) peer().gso.Withdraw();
}

Drop Path::OnLegPacket(Time now, const wire::Packet& packet) {
  now_ = now;
  const bool was_closed = leg_.sender() == nullptr;
  if (const Drop drop = leg_.Admit(packet)) return drop;
  if (was_closed) window_ = {};
  if (packet.opcode == wire::Opcode::kBulkStatus) {
    OnStatus(packet);
  } else if (leg_is_suspended_) {
    probes_ = 0;
    silent_since_ = now;
  }
  return {};
}

void Path::OnStatus(const wire::Packet& status) {
  const std::optional<bulk::Sender::Report> report =
      leg_.sender()->OnStatus(now_, status, round_trip_);
  if (!report) return;
  if (report->delivered_psn) {
    const wire::Psn expected = wire::RestorePsn(status.psn, unacked_);
    nak_is_due_ = wire::RestorePsn(*report->delivered_psn, expected) >= expected;
  }
  const uint32_t grant = std::max<uint32_t>(status.seth.window, kMinGrant);
  peer().window.OnGrant(now_, grant);
  window_.OnArrived(now_, report->arrived, grant, round_trip_);
  if (report->lost > 0) {
    window_.OnLost(now_, report->lost, report->newest_lost, round_trip_);
    round_trip_.OnLoss();
    lossy_until_ = now_ + kLossMemory;
    if (report->most_attempts >= kSuspiciousAttempts) peer().gso.Withdraw();
  }
  probes_ = 0;
  leg_is_suspended_ = false;
  OnAnswer();
  UpdateShare();
  qp_.owner().Wake();
}

// Timers.

Time Path::deadline() const {
  const Time unanswered_since = std::min(requests_unanswered_since(), leg_unanswered_since());
  return std::min(
      {ProbeDeadline(unanswered_since), silence_deadline(), pacer_.deadline(), leg_.deadline()});
}

Time Path::silence_deadline() const {
  const bool waits = standard_in_flight() > 0 || (has_unanswered_packets() && !leg_is_suspended_);
  return waits ? silent_since_ + round_trip_.SilenceTime() : kNever;
}

// The leg's sender probes for requests that are on the leg, and the peer's for their responses. A
// QP whose attributes rule out retransmission sends no request as a probe either.
Time Path::requests_unanswered_since() const {
  if (unacked_ == sent_end_ || qp_.attributes().timeout == 0 || qp_.attributes().retry_cnt == 0) {
    return kNever;
  }
  return unacked_ < standard_end_ || nak_is_due_ ? requests_active_at_ : kNever;
}

Time Path::leg_unanswered_since() const {
  if (!has_unanswered_packets()) return kNever;
  const bulk::Sender& leg = *leg_.sender();
  return leg.last_sent() - silent_since_ > kLegPatience ? kNever
                                                        : leg.last_sent() + leg.reorder_window();
}

Time Path::ProbeDeadline(Time unanswered_since) const {
  return unanswered_since == kNever ? kNever : unanswered_since + round_trip_.ProbeTimeout(probes_);
}

bool Path::OnTimer(Time now) {
  now_ = now;
  leg_.OnTimer(now);
  if (now >= pacer_.deadline()) {
    pacer_.OnDeadline();
    qp_.owner().Wake();
  }
  if (now >= silence_deadline()) OnSilence();

  const bool for_leg = now >= ProbeDeadline(leg_unanswered_since());
  const bool for_requests = now >= ProbeDeadline(requests_unanswered_since());
  if ((for_leg || for_requests) && probes_ < UINT8_MAX) ++probes_;
  if (for_leg) ProbeLeg();
  if (for_requests) {
    requests_active_at_ = now;
    timed_since_ = kNever;
  }
  return for_requests;
}

// The packets have left the peer's ring by now, so they must not hold up other QPs.
void Path::OnSilence() {
  if (!std::exchange(met_silence_, true)) peer().is_silent = true;
  leg_is_suspended_ = has_unanswered_packets();
  counted_from_ = sent_end_;
  UpdateShare();
  qp_.owner().Wake();
}

// The probe is a resync, which is cheap if the peer was only slow. Its echo reveals every loss.
void Path::ProbeLeg() {
  qp_.Count(PortCounter::kBulkProbes);
  leg_.sender()->SendResync(now_);
}

}  // namespace verbsd::roce
