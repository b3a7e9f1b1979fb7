#include "protocol/tcp/connection.h"

#include <algorithm>
#include <cerrno>

// The user calls, output and timers. connection_input.cc processes arriving segments.
namespace verbsd::tcp {

Connection::Connection(Host& host, Time now, const Spec& spec, const Segment* syn)
    : host_(&host),
      spec_(spec),
      opened_at_(now),
      syn_due_(now + Rto::kInitial),
      expires_(now + host.settings.handshake_timeout),
      last_received_at_(now) {
  host.counters.Add(syn != nullptr ? PortCounter::kTcpPassiveOpens : PortCounter::kTcpActiveOpens);
  if (syn != nullptr) Negotiate(*syn);
}

void Connection::set_host(Host& host) {
  host_ = &host;
  if (sender_) sender_->set_host(host);
  if (receiver_) receiver_->set_host(host);
}

size_t Connection::Write(Bytes bytes) {
  if (state_ != State::kEstablished && state_ != State::kCloseWait) return 0;
  const size_t taken = sender_->Write(bytes);
  writer_waits_ = taken < bytes.size();
  return taken;
}

void Connection::Shutdown() {
  shut_down_ = true;
  if (state_ != State::kEstablished && state_ != State::kCloseWait) return;
  state_ = state_ == State::kEstablished ? State::kFinWait1 : State::kLastAck;
  sender_->QueueFin();
}

void Connection::Close() {
  if (connecting()) return Abort(ECONNABORTED);
  orphan_ = true;
  if (receiver_) receiver_->Discard();
  Shutdown();
}

void Connection::Abort(int error) {
  if (state_ == State::kClosed || state_ == State::kTimeWait) return;
  if (state_ != State::kSynSent) {
    host_->Send(spec_.ends, spec_.traffic_class,
                {.seq = WireSeq(sender_->control_seq()),
                 .ack = WireSeq(receiver_->nxt()),
                 .flags = kRst | kAck});
  }
  End(error);
}

// Received data stays readable, because a peer may send an error message just before it resets.
void Connection::End(int error) {
  state_ = State::kClosed;
  error_ = error;
  user_event_ = true;
}

uint16_t Connection::LocalMss() const {
  return static_cast<uint16_t>(host_->ip.mtu() - spec_.ends.header_size());
}

uint32_t Connection::TimestampAt(Time now) const {
  return spec_.timestamp_offset + static_cast<uint32_t>(now.time_since_epoch() / 1ms);
}

uint32_t Connection::Transmit(Time now, uint32_t budget) {
  if (state_ == State::kClosed) return 0;
  if (connecting()) {
    if (!std::exchange(syn_pending_, false)) return 0;
    SendSyn(now);
    return 1;
  }
  if (orphan_ && expires_ == kNever) expires_ = now + host_->settings.linger;

  // A full segment has no room for SACK blocks, and is never made shorter for them.
  if (now >= receiver_->ack_deadline() && receiver_->has_blocks()) SendAck(now);
  uint32_t used = 0;
  for (; used < budget; ++used) {
    const std::optional<Range> next = sender_->Next(now);
    if (!next) break;
    Send(now, *next);
  }
  if (now >= receiver_->ack_deadline()) SendAck(now);
  return used;
}

void Connection::SendSyn(Time now) {
  const uint32_t buffer = host_->settings.receive_buffer;
  Segment syn{.seq = spec_.iss,
              .flags = kSyn,
              .window = static_cast<uint16_t>(std::min<uint32_t>(buffer, UINT16_MAX)),
              .mss = LocalMss(),
              .sack_permitted = sack_};
  if (window_scaling_) syn.window_scale = Receiver::ShiftFor(buffer);
  if (timestamps_) syn.timestamps = {TimestampAt(now), ts_recent_};
  if (state_ == State::kSynReceived) {
    syn.flags |= kAck;
    syn.ack = WireSeq(receiver_->nxt());
  }
  host_->Send(spec_.ends, spec_.traffic_class, syn);
}

void Connection::Send(Time now, Range range) {
  // A probe is outside the peer's window, so the peer would ignore an ACK piggybacked on it.
  if (range.begin < sender_->una() && receiver_->ack_deadline() != kNever) SendAck(now);
  const bool fin = !range.empty() && range.end > sender_->end();
  const size_t size = range.size() - fin;
  Segment segment{.seq = WireSeq(range.begin)};
  if (fin) segment.flags |= kFin;
  if (size > 0 && range.end == sender_->end()) segment.flags |= kPsh;
  if (timestamps_) segment.timestamps = {TimestampAt(now), ts_recent_};
  const size_t room = std::min(kMaxOptionsSize - segment.options_size(), segment_size() - size);
  receiver_->Acknowledge(segment, sack_ ? SackBlocksThatFit(room) : 0);
  host_->Send(spec_.ends, spec_.traffic_class, segment, size,
              [&](MutableBytes out) { sender_->Load(range.begin, out); });
}

void Connection::SendAck(Time now) { Send(now, {sender_->control_seq(), sender_->control_seq()}); }

Time Connection::deadline() const {
  if (state_ == State::kClosed) return kNever;
  if (connecting()) return std::min(syn_due_, expires_);
  return std::min({expires_, sender_->deadline(), receiver_->ack_deadline(), KeepAliveDeadline()});
}

// Keep-alives are sent only while no data is outstanding (RFC 9293 3.8.4).
Time Connection::KeepAliveDeadline() const {
  if (!sender_->idle() || state_ == State::kTimeWait) return kNever;
  const Settings& settings = host_->settings;
  return last_received_at_ + settings.keep_alive_idle + keep_alives_ * settings.keep_alive_interval;
}

void Connection::OnTimer(Time now) {
  if (now < deadline()) return;
  if (now >= expires_) return state_ == State::kTimeWait ? End(0) : TimeOut();
  if (connecting()) {
    syn_pending_ = true;
    syn_due_ = now + std::min(Rto::kInitial * (1 << std::min(++syn_timeouts_, 6)), Rto::kMax);
    host_->counters.Add(PortCounter::kTcpTimeouts);
    host_->counters.Add(PortCounter::kTcpRetransSegs);
    return;
  }
  if (sender_->HasTimedOut(now)) return TimeOut();
  sender_->OnTimer(now);
  if (now < KeepAliveDeadline()) return;

  if (keep_alives_ == host_->settings.keep_alive_probes) return TimeOut();
  // The probes keep their spacing, even if this one is late.
  last_received_at_ += now - KeepAliveDeadline();
  ++keep_alives_;
  host_->counters.Add(PortCounter::kTcpKeepAlives);
  Send(now, {sender_->una() - 1, sender_->una() - 1});
  sender_->ShrinkToFit();
  receiver_->ShrinkToFit();
}

void Connection::TimeOut() {
  host_->counters.Add(PortCounter::kTcpGaveUp);
  Abort(ETIMEDOUT);
}

}  // namespace verbsd::tcp
