#include "protocol/tcp/sender.h"

#include <algorithm>

namespace verbsd::tcp {
namespace {

constexpr int64_t kMinBufferLimit = 64 << 10;
constexpr Duration kMaxPersistInterval = 10s;

// A loss probe allows for a peer that is off its core, and for the 40 ms by which Linux delays the
// ACK of a lone segment.
constexpr Duration kMinProbeTimeout = 2ms;
constexpr Duration kPeerAckDelay = 50ms;

}  // namespace

Sender::Sender(Host& host, const Terms& terms)
    : host_(&host),
      smss_(terms.smss),
      shift_(terms.shift),
      sack_(terms.sack),
      buffer_(host.pages, terms.first),
      una_(terms.first),
      nxt_(terms.first),
      end_(terms.first),
      edge_(terms.first),
      congestion_(terms.smss, false),
      cwnd_full_at_(terms.first) {}

void Sender::Start(Seq seq, const Segment& segment, std::optional<Duration> rtt,
                   bool syn_was_lost) {
  const int64_t window = int64_t{segment.window} << (segment.has(kSyn) ? 0 : shift_);
  wl1_ = seq;
  edge_ = una_ + window;
  max_window_ = window;
  if (rtt) rto_.OnSample(*rtt);
  congestion_ = Congestion(smss_, syn_was_lost);
}

// Writing.

// Enough to fill the next window too. More would only cost memory on each of many connections.
int64_t Sender::buffer_limit() const {
  return std::min<int64_t>(host_->settings.send_buffer,
                           std::max(2 * congestion_.cwnd(), kMinBufferLimit));
}

bool Sender::has_room() const {
  return end_ - una_ < buffer_limit() && cuts_.size() < kMaxSegments;
}

size_t Sender::Write(Bytes bytes) {
  size_t taken = 0;
  while (taken < bytes.size() && has_room()) {
    const Bytes record = bytes.subspan(taken, std::min<size_t>(bytes.size() - taken, smss_));
    buffer_.Store(end_, record);
    end_ += std::ssize(record);
    taken += record.size();

    const Seq last_begin = cuts_.size() > 1 ? cuts_[cuts_.size() - 2] : nxt_;
    if (!cuts_.empty() && end_ - last_begin <= smss_) {
      cuts_.back() = end_;
    } else {
      cuts_.Append(end_);
    }
  }
  return taken;
}

// Choosing a segment.

// NextSeg() of RFC 6675. The loss probe does the work of its optional rules 3 and 4.
std::optional<Range> Sender::Next(Time now) {
  if (urgent_ != Urgent::kNone) {
    if (const auto segment = NextUrgent(now)) return segment;
  }
  if (const auto lost = scoreboard_.FirstLost()) {
    if (lost->begin >= edge_ || !FitsCwnd(*lost)) return std::nullopt;
    return Retransmit(*lost);
  }
  if (const auto segment = Unsent(false)) {
    if (flight_size() == 0 && now - last_sent_ > rto_.value()) congestion_.OnIdle();
    if (!FitsCwnd(*segment)) return std::nullopt;
    return SendNew(now, *segment);
  }
  // No ACK is on its way to open the window, and an update can be lost (RFC 9293 3.8.6.1).
  if (!cuts_.empty() && flight_size() == 0 && persist_at_ == kNever) {
    persist_interval_ = std::min(rto_.value(), kMaxPersistInterval);
    persist_at_ = now + persist_interval_;
  }
  return std::nullopt;
}

std::optional<Range> Sender::NextUrgent(Time now) {
  const Urgent urgent = std::exchange(urgent_, Urgent::kNone);
  if (urgent == Urgent::kRetransmission) {
    const auto lost = scoreboard_.FirstLost();
    return lost ? std::optional(Retransmit(*lost)) : std::nullopt;
  }
  if (urgent == Urgent::kWindowProbe) {
    if (const auto segment = Unsent(true)) return SendNew(now, *segment);
    host_->counters.Add(PortCounter::kTcpWindowProbes);
    return Range{una_ - 1, una_ - 1};
  }

  // RFC 8985 7.3.
  const auto last = scoreboard_.LastUnsacked();
  if (!last) return std::nullopt;
  host_->counters.Add(PortCounter::kTcpLossProbes);
  if (const auto segment = Unsent(false)) return SendNew(now, *segment);
  if (phase_ == Phase::kOpen && !probe_end_) probe_end_ = last->end;
  return Retransmit(*last);
}

// Without SACK, a duplicate ACK is all that says a segment has left the network.
bool Sender::FitsCwnd(Range segment) {
  const int64_t pipe = scoreboard_.pipe() - static_cast<int64_t>(dup_acks_) * smss_;
  if (pipe + segment.size() <= congestion_.cwnd()) return true;
  cwnd_full_at_ = nxt_;
  return false;
}

// The first segment that has never been sent, if the peer's window lets it go.
std::optional<Range> Sender::Unsent(bool allow_silly) const {
  if (scoreboard_.size() == kMaxSegments) return std::nullopt;
  if (cuts_.empty()) {
    return finishing_ && nxt_ == end_ ? std::optional(Range{end_, end_ + 1}) : std::nullopt;
  }
  if (cuts_.front() <= edge_) return Range{nxt_, cuts_.front()};
  // Records are divided only for a window that may never take them whole (RFC 9293 3.8.6.2.1).
  const Range usable{nxt_, edge_};
  if (usable.empty() || (!allow_silly && usable.size() < max_window_ / 2)) return std::nullopt;
  return usable;
}

Range Sender::SendNew(Time now, Range segment) {
  if (flight_size() == 0) {
    retransmit_at_ = now + rto_.value();
    persist_at_ = give_up_at_ = kNever;
  }
  nxt_ = segment.end;
  if (!cuts_.empty() && cuts_.front() == nxt_) cuts_.pop_front();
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
  // A peer that has shrunk its window would drop SND.NXT. Scaling only seems to shrink it.
  return nxt_ - edge_ < (1 << shift_) ? nxt_ : std::max(edge_, una_);
}

// Acknowledgments.

void Sender::OnAck(Time now, Seq seq, const Segment& segment, std::optional<Duration> echo_age) {
  const Seq ack = RestoreSeq(segment.ack, una_);
  if (ack < una_) return;
  const int64_t window = int64_t{segment.window} << shift_;
  const bool duplicate = ack == una_ && segment.length() == 0 && ack + window == edge_;
  UpdateWindow(seq, ack, window);

  if (probe_end_) JudgeLossProbe(ack, segment, duplicate);
  if (ack > una_) {
    OnNewAck(now, ack, echo_age);
  } else if (duplicate && !sack_) {
    OnDuplicateAck();
  }
  if (sack_ && !segment.sack.empty()) OnSack(now, segment.sack);
  // A peer may keep its window closed for as long as it answers.
  if (window == 0) give_up_at_ = kNever;
}

void Sender::UpdateWindow(Seq seq, Seq ack, int64_t window) {
  // Of two that differ in nothing else, the wider is the later, unless the window has been shut.
  const bool later =
      ack > una_ || seq > wl1_ || (seq == wl1_ && (ack + window > edge_ || window == 0));
  if (!later) return;
  wl1_ = seq;
  edge_ = ack + window;
  max_window_ = std::max(max_window_, window);
}

void Sender::OnNewAck(Time now, Seq ack, std::optional<Duration> echo_age) {
  // One sample a round trip. Timestamps are coarse, so they serve only after a retransmission.
  if (timing_ && ack >= timing_->end) {
    rto_.OnSample(now - timing_->sent);
    timing_.reset();
  } else if (echo_age && phase_ == Phase::kAfterTimeout && give_up_at_ != kNever) {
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
    urgent_ = Urgent::kRetransmission;
  } else {
    dup_acks_ = 0;
  }

  retransmit_at_ = flight_size() > 0 ? now + rto_.value() : kNever;
  give_up_at_ = kNever;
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

// RFC 6675 5.
void Sender::OnSack(Time now, const SackBlocks& blocks) {
  bool news = false;
  for (const SackBlock& block : blocks) {
    const Range range{RestoreSeq(block.left, una_), RestoreSeq(block.right, una_)};
    if (range.end <= nxt_) news |= scoreboard_.Sack(range);
  }
  if (!news) return;

  // What a probe has overtaken was sent too long before it to be merely late.
  const size_t threshold = std::exchange(probed_, false) ? 1 : Scoreboard::kDupThresh;
  scoreboard_.FindLosses(threshold);
  // A lost retransmission is a second sign of congestion (RFC 5681 4.3).
  const bool lost_again = scoreboard_.FindLostRetransmissions(recovery_point_);
  if (phase_ == Phase::kOpen ? scoreboard_.FirstLost().has_value() : lost_again) EnterRecovery();
  ArmLossProbe(now);
}

void Sender::EnterRecovery() {
  host_->counters.Add(PortCounter::kTcpFastRecoveries);
  congestion_.OnLoss(flight_size());
  phase_ = Phase::kFastRecovery;
  recovery_point_ = nxt_;
  urgent_ = Urgent::kRetransmission;
  probe_end_.reset();
}

// Unless the peer says that it had the segment already, the probe repaired a loss (RFC 8985 7.4).
void Sender::JudgeLossProbe(Seq ack, const Segment& segment, bool duplicate) {
  if (ack < *probe_end_) return;
  const bool needless =
      segment.sack.empty() ? duplicate : segment.sack.front().right == WireSeq(*probe_end_);
  if (!needless && ack == *probe_end_) return;
  if (!needless) congestion_.OnLoss(congestion_.cwnd());
  probe_end_.reset();
}

// Timers.

// RFC 8985 7.2, and in fast recovery too.
void Sender::ArmLossProbe(Time now) {
  probe_at_ = kNever;
  if (!sack_ || probed_ || flight_size() == 0 || phase_ == Phase::kAfterTimeout || !rto_.srtt()) {
    return;
  }
  probe_at_ = now + std::max(2 * *rto_.srtt(), kMinProbeTimeout);
  if (flight_size() <= smss_ && scoreboard_.sacked() == 0) probe_at_ += kPeerAckDelay;
}

Time Sender::deadline() const {
  return std::min({probe_at_, retransmit_at_, persist_at_, give_up_at_});
}

void Sender::OnTimer(Time now) {
  if (now >= retransmit_at_) {
    OnRetransmissionTimeout(now);
  } else if (now >= probe_at_) {
    OnProbeTimeout();
  } else if (now >= persist_at_) {
    persist_interval_ = std::min(2 * persist_interval_, kMaxPersistInterval);
    persist_at_ = now + persist_interval_;
    give_up_at_ = std::min(give_up_at_, now + host_->settings.user_timeout);
    urgent_ = Urgent::kWindowProbe;
  }
}

void Sender::OnProbeTimeout() {
  probe_at_ = kNever;
  probed_ = true;
  // A gap with too few segments above it has now had the time to fill.
  scoreboard_.FindLosses(1);
  if (!scoreboard_.FirstLost()) {
    urgent_ = Urgent::kLossProbe;
  } else if (phase_ == Phase::kOpen) {
    EnterRecovery();
  } else {
    urgent_ = Urgent::kRetransmission;
  }
}

// RFC 6298 5.4 to 5.6, RFC 5681 3.1 and RFC 6675 5.1.
void Sender::OnRetransmissionTimeout(Time now) {
  host_->counters.Add(PortCounter::kTcpTimeouts);
  if (phase_ != Phase::kAfterTimeout) congestion_.OnLoss(flight_size());
  congestion_.OnTimeout();
  scoreboard_.MarkAllLost();
  phase_ = Phase::kAfterTimeout;
  recovery_point_ = nxt_;
  dup_acks_ = 0;
  urgent_ = Urgent::kRetransmission;
  probe_at_ = kNever;
  probe_end_.reset();

  rto_.BackOff();
  retransmit_at_ = now + rto_.value();
  give_up_at_ = std::min(give_up_at_, now + host_->settings.user_timeout);
}

void Sender::ShrinkToFit() {
  buffer_.ShrinkToFit();
  cuts_.ShrinkToFit();
  scoreboard_.ShrinkToFit();
}

void Sender::set_host(Host& host) {
  host_ = &host;
  buffer_.set_pool(host.pages);
}

}  // namespace verbsd::tcp
