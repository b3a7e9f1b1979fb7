#include "protocol/tcp/sender.h"

#include <algorithm>

namespace verbsd::tcp {
namespace {

constexpr int64_t kMinBufferLimit = 64 << 10;
constexpr Duration kMaxPersistInterval = 10s;

// The loss probe timeout allows for a descheduled peer, and for Linux's 40 ms delayed ACK.
constexpr Duration kMinProbeTimeout = 2ms;
constexpr Duration kPeerAckDelay = 50ms;

}  // namespace

Sender::Sender(Host& host, Seq first, int64_t smss, uint8_t shift, bool sack)
    : host_(&host),
      smss_(smss),
      shift_(shift),
      sack_(sack),
      buffer_(host.pages, first),
      una_(first),
      nxt_(first),
      end_(first),
      window_end_(first),
      congestion_(smss, false),
      cwnd_full_at_(first) {}

void Sender::Start(Seq seq, const Segment& segment, std::optional<Duration> rtt,
                   bool syn_was_lost) {
  const int64_t window = int64_t{segment.window} << (segment.has(kSyn) ? 0 : shift_);
  wl1_ = seq;
  window_end_ = una_ + window;
  max_window_ = window;
  if (rtt) rto_.OnSample(*rtt);
  congestion_ = Congestion(smss_, syn_was_lost);
}

// The buffer holds two windows. More would only cost memory on each of many connections.
int64_t Sender::buffer_limit() const {
  return std::min<int64_t>(host_->settings.send_buffer,
                           std::max(2 * congestion_.cwnd(), kMinBufferLimit));
}

bool Sender::has_room() const {
  return end_ - una_ < buffer_limit() && segment_ends_.size() < kMaxSegments;
}

size_t Sender::Write(Bytes bytes) {
  size_t taken = 0;
  while (taken < bytes.size() && has_room()) {
    const Bytes record = bytes.subspan(taken, std::min<size_t>(bytes.size() - taken, smss_));
    buffer_.Store(end_, record);
    end_ += std::ssize(record);
    taken += record.size();

    const Seq last_begin =
        segment_ends_.size() > 1 ? segment_ends_[segment_ends_.size() - 2] : nxt_;
    if (!segment_ends_.empty() && end_ - last_begin <= smss_) {
      segment_ends_.back() = end_;
    } else {
      segment_ends_.Append(end_);
    }
  }
  return taken;
}

// NextSeg() of RFC 6675. The loss probe does the work of its optional rules 3 and 4.
std::optional<Range> Sender::Next(Time now) {
  if (forced_ != Forced::kNone) {
    if (const auto segment = NextForced(now)) return segment;
  }
  if (const auto lost = scoreboard_.FirstLost()) {
    if (lost->begin >= window_end_ || !FitsCwnd(*lost)) return std::nullopt;
    return Retransmit(*lost);
  }
  if (const auto segment = Unsent(false)) {
    if (flight_size() == 0 && now - last_sent_ > rto_.value()) congestion_.OnIdle();
    if (!FitsCwnd(*segment)) return std::nullopt;
    return SendNew(now, *segment);
  }
  // Start the persist timer: no ACK is due, and a window update can be lost (RFC 9293 3.8.6.1).
  if (!segment_ends_.empty() && flight_size() == 0 && persist_at_ == kNever) {
    persist_interval_ = std::min(rto_.value(), kMaxPersistInterval);
    persist_at_ = now + persist_interval_;
  }
  return std::nullopt;
}

std::optional<Range> Sender::NextForced(Time now) {
  const Forced forced = std::exchange(forced_, Forced::kNone);
  if (forced == Forced::kRetransmission) {
    const auto lost = scoreboard_.FirstLost();
    return lost ? std::optional(Retransmit(*lost)) : std::nullopt;
  }
  if (forced == Forced::kWindowProbe) {
    if (const auto segment = Unsent(true)) return SendNew(now, *segment);
    host_->counters.Add(PortCounter::kTcpWindowProbes);
    return Range{una_ - 1, una_ - 1};
  }

  // A tail loss probe is new data if possible, or else the last segment (RFC 8985 7.3).
  const auto last = scoreboard_.LastUnsacked();
  if (!last) return std::nullopt;
  host_->counters.Add(PortCounter::kTcpLossProbes);
  if (const auto segment = Unsent(false)) return SendNew(now, *segment);
  if (phase_ == Phase::kOpen && !probe_end_) probe_end_ = last->end;
  return Retransmit(*last);
}

// Without SACK, each duplicate ACK is taken to mean that one segment has left the network.
bool Sender::FitsCwnd(Range segment) {
  const int64_t pipe = scoreboard_.pipe() - static_cast<int64_t>(dup_acks_) * smss_;
  if (pipe + segment.size() <= congestion_.cwnd()) return true;
  cwnd_full_at_ = nxt_;
  return false;
}

// Returns the first unsent segment, if the peer's window allows it.
std::optional<Range> Sender::Unsent(bool override_sws) const {
  if (scoreboard_.size() == kMaxSegments) return std::nullopt;
  if (segment_ends_.empty()) {
    return fin_queued_ && nxt_ == end_ ? std::optional(Range{end_, end_ + 1}) : std::nullopt;
  }
  if (segment_ends_.front() <= window_end_) return Range{nxt_, segment_ends_.front()};
  // A segment is split only if the window may never fit it (SWS avoidance, RFC 9293 3.8.6.2.1).
  const Range usable{nxt_, window_end_};
  if (usable.empty() || (!override_sws && usable.size() < max_window_ / 2)) return std::nullopt;
  return usable;
}

Range Sender::SendNew(Time now, Range segment) {
  if (flight_size() == 0) {
    retransmit_at_ = now + rto_.value();
    persist_at_ = user_timeout_at_ = kNever;
  }
  nxt_ = segment.end;
  if (!segment_ends_.empty() && segment_ends_.front() == nxt_) segment_ends_.pop_front();
  scoreboard_.Add(segment);
  if (!timing_) timing_ = {nxt_, now};
  last_sent_ = now;
  ArmLossProbe(now);
  return segment;
}

Range Sender::Retransmit(Range segment) {
  scoreboard_.OnRetransmit(segment);
  timing_.reset();  // Karn's algorithm.
  host_->counters.Add(PortCounter::kTcpRetransSegs);
  return segment;
}

Seq Sender::control_seq() const {
  // A peer that has shrunk its window would drop SND.NXT. Rounding by the scale is not shrinking.
  return nxt_ - window_end_ < (1 << shift_) ? nxt_ : std::max(window_end_, una_);
}

void Sender::OnAck(Time now, Seq seq, const Segment& segment, std::optional<Duration> echo_age) {
  const Seq ack = RestoreSeq(segment.ack, una_);
  if (ack < una_) return;
  const int64_t window = int64_t{segment.window} << shift_;
  const bool duplicate = ack == una_ && segment.length() == 0 && ack + window == window_end_;
  UpdateWindow(seq, ack, window);

  if (probe_end_) OnLossProbeAck(ack, segment, duplicate);
  if (ack > una_) {
    OnNewAck(now, ack, echo_age);
  } else if (duplicate && !sack_) {
    OnDuplicateAck();
  }
  if (sack_ && !segment.sack.empty()) OnSack(now, segment.sack);
  // A peer may keep its window closed for as long as it answers.
  if (window == 0) user_timeout_at_ = kNever;
}

void Sender::UpdateWindow(Seq seq, Seq ack, int64_t window) {
  // With equal SEG.SEQ and SEG.ACK, only a larger window or a zero window counts as newer.
  const bool later =
      ack > una_ || seq > wl1_ || (seq == wl1_ && (ack + window > window_end_ || window == 0));
  if (!later) return;
  wl1_ = seq;
  window_end_ = ack + window;
  max_window_ = std::max(max_window_, window);
}

void Sender::OnNewAck(Time now, Seq ack, std::optional<Duration> echo_age) {
  // One segment is timed per round trip. Timestamps are coarse, so they are used only after an RTO.
  if (timing_ && ack >= timing_->end) {
    rto_.OnSample(now - timing_->sent);
    timing_.reset();
  } else if (echo_age && phase_ == Phase::kAfterTimeout && user_timeout_at_ != kNever) {
    rto_.OnSample(*echo_age);
  }
  if (phase_ != Phase::kFastRecovery && una_ < cwnd_full_at_) congestion_.OnAck(ack - una_);

  una_ = ack;
  buffer_.ReleaseBefore(std::min(ack, end_));
  const size_t segments = scoreboard_.Acknowledge(ack);
  if (ack >= recovery_point_) phase_ = Phase::kOpen;
  if (phase_ == Phase::kFastRecovery && !sack_) {
    // A partial acknowledgment shows the next loss (RFC 6582 3.2).
    dup_acks_ -= std::min(dup_acks_, std::max<size_t>(segments, 1) - 1);
    scoreboard_.MarkFirstLost();
    forced_ = Forced::kRetransmission;
  } else {
    dup_acks_ = 0;
  }

  retransmit_at_ = flight_size() > 0 ? now + rto_.value() : kNever;
  user_timeout_at_ = kNever;
  probed_ = false;
  ArmLossProbe(now);
}

void Sender::OnDuplicateAck() {
  if (phase_ == Phase::kAfterTimeout || dup_acks_ + 1 >= scoreboard_.size()) return;
  if (++dup_acks_ == Scoreboard::kDupThresh && phase_ == Phase::kOpen) {
    scoreboard_.MarkFirstLost();
    EnterRecovery();
  }
}

// Updates the scoreboard, and starts loss recovery if needed (RFC 6675 5).
void Sender::OnSack(Time now, const SackBlocks& blocks) {
  bool newly_sacked = false;
  for (const SackBlock& block : blocks) {
    const Range range{RestoreSeq(block.left, una_), RestoreSeq(block.right, una_)};
    if (range.end <= nxt_) newly_sacked |= scoreboard_.Sack(range);
  }
  if (!newly_sacked) return;

  // A segment still missing when a loss probe is SACKed is too old to be merely reordered.
  const size_t threshold = std::exchange(probed_, false) ? 1 : Scoreboard::kDupThresh;
  scoreboard_.FindLosses(threshold);
  // A lost retransmission is a second indication of congestion (RFC 5681 4.3).
  const bool lost_again = scoreboard_.FindLostRetransmissions(recovery_point_);
  if (phase_ == Phase::kOpen ? scoreboard_.FirstLost().has_value() : lost_again) EnterRecovery();
  ArmLossProbe(now);
}

void Sender::EnterRecovery() {
  host_->counters.Add(PortCounter::kTcpFastRecoveries);
  congestion_.OnLoss(flight_size());
  phase_ = Phase::kFastRecovery;
  recovery_point_ = nxt_;
  forced_ = Forced::kRetransmission;
  probe_end_.reset();
}

// Unless the peer reports a duplicate, the probe repaired a loss (RFC 8985 7.4).
void Sender::OnLossProbeAck(Seq ack, const Segment& segment, bool duplicate) {
  if (ack < *probe_end_) return;
  const bool spurious =
      segment.sack.empty() ? duplicate : segment.sack.front().right == WireSeq(*probe_end_);
  if (!spurious && ack == *probe_end_) return;
  if (!spurious) congestion_.OnLoss(congestion_.cwnd());
  probe_end_.reset();
}

// Schedules the tail loss probe (RFC 8985 7.2). Unlike the RFC, it does so in fast recovery too.
void Sender::ArmLossProbe(Time now) {
  probe_at_ = kNever;
  if (!sack_ || probed_ || flight_size() == 0 || phase_ == Phase::kAfterTimeout || !rto_.srtt()) {
    return;
  }
  probe_at_ = now + std::max(2 * *rto_.srtt(), kMinProbeTimeout);
  if (flight_size() <= smss_ && scoreboard_.sacked() == 0) probe_at_ += kPeerAckDelay;
}

Time Sender::deadline() const {
  return std::min({probe_at_, retransmit_at_, persist_at_, user_timeout_at_});
}

void Sender::OnTimer(Time now) {
  if (now >= retransmit_at_) {
    OnRetransmissionTimeout(now);
  } else if (now >= probe_at_) {
    OnProbeTimeout();
  } else if (now >= persist_at_) {
    persist_interval_ = std::min(2 * persist_interval_, kMaxPersistInterval);
    persist_at_ = now + persist_interval_;
    user_timeout_at_ = std::min(user_timeout_at_, now + host_->settings.user_timeout);
    forced_ = Forced::kWindowProbe;
  }
}

void Sender::OnProbeTimeout() {
  probe_at_ = kNever;
  probed_ = true;
  // A gap with fewer than DupThresh SACKed segments above it is now too old to be reordering.
  scoreboard_.FindLosses(1);
  if (!scoreboard_.FirstLost()) {
    forced_ = Forced::kLossProbe;
  } else if (phase_ == Phase::kOpen) {
    EnterRecovery();
  } else {
    forced_ = Forced::kRetransmission;
  }
}

// This follows RFC 6298 5.4 to 5.6, RFC 5681 3.1 and RFC 6675 5.1.
void Sender::OnRetransmissionTimeout(Time now) {
  host_->counters.Add(PortCounter::kTcpTimeouts);
  if (phase_ != Phase::kAfterTimeout) congestion_.OnLoss(flight_size());
  congestion_.OnTimeout();
  scoreboard_.MarkAllLost();
  phase_ = Phase::kAfterTimeout;
  recovery_point_ = nxt_;
  dup_acks_ = 0;
  forced_ = Forced::kRetransmission;
  probe_at_ = kNever;
  probe_end_.reset();

  rto_.BackOff();
  retransmit_at_ = now + rto_.value();
  user_timeout_at_ = std::min(user_timeout_at_, now + host_->settings.user_timeout);
}

void Sender::ShrinkToFit() {
  buffer_.ShrinkToFit();
  segment_ends_.ShrinkToFit();
  scoreboard_.ShrinkToFit();
}

void Sender::set_host(Host& host) {
  host_ = &host;
  buffer_.set_pool(host.pages);
}

}  // namespace verbsd::tcp
