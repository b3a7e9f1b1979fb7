#include <algorithm>
#include <cerrno>

#include "protocol/tcp/connection.h"

// SEGMENT ARRIVES (RFC 9293 3.10.7), with the checks of RFC 5961 and RFC 7323.
namespace verbsd::tcp {
namespace {

constexpr uint16_t kDefaultMssV6 = 1220;
// This is Linux's minimum. A smaller MSS would turn a little data into very many segments.
constexpr uint16_t kMinMss = 88;
constexpr uint8_t kMaxShift = 14;

// The limit is per connection, because a shared one would leak information about the others.
constexpr int kChallengesPerSecond = 10;

bool IsOlder(uint32_t timestamp, uint32_t than) {
  return static_cast<int32_t>(timestamp - than) < 0;
}

}  // namespace

void Connection::Negotiate(const Segment& syn) {
  state_ = State::kSynReceived;
  window_scaling_ = syn.window_scale.has_value();
  sack_ = syn.sack_permitted;
  timestamps_ = syn.timestamps.has_value();
  if (timestamps_) ts_recent_ = syn.timestamps->value;

  const uint16_t mss = syn.mss.value_or(spec_.ends.remote.is_v4() ? kDefaultMss : kDefaultMssV6);
  const int64_t smss =
      std::min(std::max(mss, kMinMss), LocalMss()) - (timestamps_ ? int64_t{kTimestampsSize} : 0);
  const uint8_t shift = std::min(syn.window_scale.value_or(0), kMaxShift);
  sender_.emplace(*host_, Seq{spec_.iss} + 1, smss, shift, sack_);
  // Data on the SYN is not acknowledged, so the peer retransmits it.
  receiver_.emplace(*host_, Seq{syn.seq} + 1, smss, window_scaling_);
}

void Connection::Establish(Time now, Seq seq, const Segment& segment) {
  const bool syn_was_lost = syn_timeouts_ > 0;
  sender_->Start(seq, segment, syn_was_lost ? EchoAge(now, segment) : now - opened_at_,
                 syn_was_lost);
  state_ = State::kEstablished;
  expires_ = kNever;
  last_received_at_ = now;
  user_event_ = true;
  if (segment.has(kSyn)) receiver_->AckSoon();
  if (shut_down_) Shutdown();
}

// Handles a segment in the SYN-SENT state (3.10.7.3).
void Connection::ReceiveInSynSent(Time now, const Segment& segment) {
  if (segment.has(kAck) ? segment.ack != spec_.iss + 1 : !segment.has(kSyn)) {
    if (segment.has(kAck)) host_->ReplyWithReset(spec_.ends, segment);
    return host_->counters.Add(PortCounter::kDropTcpAck);
  }
  if (segment.has(kRst)) {
    host_->counters.Add(PortCounter::kTcpInRsts);
    return End(ECONNREFUSED);
  }
  if (!segment.has(kSyn)) return host_->counters.Add(PortCounter::kDropTcpSequence);

  Negotiate(segment);
  if (segment.has(kAck)) return Establish(now, segment.seq, segment);
  syn_pending_ = true;  // This is a simultaneous open.
}

// Handles a segment in the other states (3.10.7.4).
void Connection::Receive(Time now, const Segment& segment) {
  if (state_ == State::kSynSent) return ReceiveInSynSent(now, segment);
  const Seq seq = RestoreSeq(segment.seq, receiver_->nxt());
  if (segment.has(kRst)) return OnReset(now, seq);

  if (segment.has(kSyn)) {
    if (state_ != State::kSynReceived || seq + 1 != receiver_->nxt()) {
      host_->counters.Add(PortCounter::kTcpChallengeAcks);
      return SendChallengeAck(now);  // RFC 5961 4.2.
    }
    // The peer has repeated its SYN: either ours was lost, or this is a simultaneous open.
    if (segment.has(kAck) && segment.ack == spec_.iss + 1) return Establish(now, seq, segment);
    syn_pending_ = true;
    return;
  }

  Drop drop = CheckSequence(now, seq, segment);
  if (!drop) drop = OnAck(now, seq, segment);
  if (drop) return host_->counters.Add(*drop);

  last_received_at_ = now;
  keep_alives_ = 0;
  if (timestamps_ && seq <= receiver_->last_ack_sent()) ts_recent_ = segment.timestamps->value;
  if (segment.length() > 0 && state_ != State::kClosed) OnText(now, seq, segment);
}

// Applies PAWS and the window check. Keep-alives stop TS.Recent from expiring (RFC 7323 5.5).
Drop Connection::CheckSequence(Time now, Seq seq, const Segment& segment) {
  if (timestamps_ && !segment.timestamps) return PortCounter::kDropTcpTimestamp;
  const bool stale = timestamps_ && IsOlder(segment.timestamps->value, ts_recent_);
  if (!stale && receiver_->IsAcceptable({seq, seq + segment.length()})) return {};

  // Every retransmission gets an ACK. ACKs of empty segments are rate-limited to avoid ACK loops.
  if (segment.length() > 0) {
    receiver_->NoteDuplicate({seq, seq + segment.length()});
    SendAck(now);
  } else {
    SendChallengeAck(now);
  }
  return stale ? PortCounter::kDropTcpTimestamp : PortCounter::kDropTcpSequence;
}

// Validates a RST (RFC 5961 3.2). TIME-WAIT ignores every RST (RFC 1337).
void Connection::OnReset(Time now, Seq seq) {
  if (state_ == State::kTimeWait || !receiver_->IsAcceptable({seq, seq})) {
    return host_->counters.Add(PortCounter::kDropTcpSequence);
  }
  if (seq != receiver_->nxt()) {
    host_->counters.Add(PortCounter::kTcpChallengeAcks);
    return SendChallengeAck(now);
  }
  host_->counters.Add(PortCounter::kTcpInRsts);
  End(connecting() ? ECONNREFUSED : ECONNRESET);
}

Drop Connection::OnAck(Time now, Seq seq, const Segment& segment) {
  if (!segment.has(kAck)) return PortCounter::kDropTcpAck;
  if (state_ == State::kSynReceived) {
    if (segment.ack != spec_.iss + 1) {
      host_->ReplyWithReset(spec_.ends, segment);
      return PortCounter::kDropTcpAck;
    }
    Establish(now, seq, segment);
    return {};
  }
  if (!sender_->IsAcceptable(RestoreSeq(segment.ack, sender_->una()))) {
    SendChallengeAck(now);
    return PortCounter::kDropTcpAck;
  }

  sender_->OnAck(now, seq, segment, EchoAge(now, segment));
  if (writer_waits_ && sender_->has_room()) {
    writer_waits_ = false;
    user_event_ = true;
  }
  if (!sender_->fin_acknowledged()) return {};
  if (state_ == State::kFinWait1) {
    state_ = State::kFinWait2;
  } else if (state_ == State::kClosing) {
    EnterTimeWait(now);
  } else if (state_ == State::kLastAck) {
    End(0);
  }
  return {};
}

// Urgent data is delivered in line, and the user is not signalled (RFC 6093).
void Connection::OnText(Time now, Seq seq, const Segment& segment) {
  const Seq before = receiver_->nxt();
  if (receiver_->Accept(now, seq, segment.payload, segment.has(kFin))) SendAck(now);
  user_event_ |= receiver_->nxt() != before;
  if (!receiver_->ended()) return;
  if (state_ == State::kEstablished) {
    state_ = State::kCloseWait;
  } else if (state_ == State::kFinWait1) {
    state_ = State::kClosing;
  } else if (state_ == State::kFinWait2 || (state_ == State::kTimeWait && segment.has(kFin))) {
    EnterTimeWait(now);
  }
}

void Connection::SendChallengeAck(Time now) {
  if (now - challenges_since_ >= 1s) {
    challenges_since_ = now;
    challenges_ = 0;
  }
  if (challenges_ == kChallengesPerSecond) return;
  ++challenges_;
  SendAck(now);
}

void Connection::EnterTimeWait(Time now) {
  state_ = State::kTimeWait;
  expires_ = now + host_->settings.time_wait;
  sender_->ShrinkToFit();
  receiver_->ShrinkToFit();
}

bool Connection::IsSupersededBy(const Segment& syn) const {
  if (state_ != State::kTimeWait) return false;
  if (syn.timestamps && !timestamps_) return true;
  if (syn.timestamps && syn.timestamps->value != ts_recent_) {
    return IsOlder(ts_recent_, syn.timestamps->value);
  }
  return RestoreSeq(syn.seq, receiver_->nxt()) >= receiver_->nxt();
}

std::optional<Duration> Connection::EchoAge(Time now, const Segment& segment) const {
  if (!timestamps_ || !segment.timestamps) return std::nullopt;
  const Duration age = (TimestampAt(now) - segment.timestamps->echo) * 1ms;
  return age <= Rto::kMax ? std::optional(age) : std::nullopt;
}

}  // namespace verbsd::tcp
