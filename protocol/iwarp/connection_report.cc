#include "protocol/iwarp/connection.h"

// What a connection tells its QP's owner: its counters, and the evidence of why it is waiting.
namespace verbsd::iwarp {
namespace {

// These are IPv4's header, and TCP's with the timestamp option.
constexpr uint32_t kSmallestHeaders = 52;

}  // namespace

// The writer can outlive the QP, in a Closer, and so cannot add to the QP's own counters itself.
void Connection::UpdateCounters() {
  const ByteStream::Statistics tcp = stream_->statistics();
  const auto before = std::exchange(counted_, {writer_.fpdus(), writer_.position(), tcp});
  qp_.own_counters().Add(PortCounter::kSentPkts, counted_.fpdus - before.fpdus);
  qp_.own_counters().Add(PortCounter::kSentBytes, counted_.bytes - before.bytes);
  qp_.Count(PortCounter::kTcpOutSegs, tcp.segments - before.tcp.segments);
  qp_.Count(PortCounter::kTcpRetransSegs, tcp.retransmissions - before.tcp.retransmissions);
}

// A Send or Write completes once TCP has it, so the stream may be stuck with no WR outstanding.
verbs::Observation Connection::Observe(Time now) {
  UpdateCounters();
  const ByteStream::Statistics& tcp = counted_.tcp;
  const uint64_t progress =
      (tcp.acknowledged != 0 ? tcp.acknowledged : writer_.written()) + reader_.position();
  if (std::exchange(observed_progress_, progress) != progress) progress_observed_at_ = now;

  const bool is_broken = stream_->condition() == ByteStream::Condition::kBroken;
  const bool tcp_waits = tcp.in_flight != 0 || tcp.has_unsent;
  if (!is_broken && !tcp_waits && requester_.is_idle() && writer_.is_flushed()) return {progress};

  const uint64_t segment_size = stream_->segment_size();
  const auto datagram_size = [&](uint64_t bytes) {
    return kSmallestHeaders + static_cast<uint32_t>(std::min(bytes, segment_size));
  };
  // TCP does not say how long its segments were, so the longest is only bounded.
  Evidence evidence{.by_elimination = Cause::kTcpPortFiltered,
                    .since = progress_observed_at_,
                    .waiting_size = datagram_size(tcp.in_flight),
                    .longest_passed = datagram_size(tcp.acknowledged)};
  if (tcp_waits && tcp.is_window_closed) evidence.evident = Cause::kPeerNotReading;
  // The peer has all that we sent, so what is missing is its response, which may be in full
  // segments.
  if (!tcp_waits && !is_broken) {
    evidence.by_elimination = Cause::kPeerNotReading;
    evidence.waiting_size = evidence.longest_passed = datagram_size(segment_size);
  }
  if (faults_ && (faults_->outgoing.is_blocked() || faults_->incoming.is_blocked())) {
    evidence.evident = Cause::kInjected;
  }
  return {progress, evidence};
}

}  // namespace verbsd::iwarp
