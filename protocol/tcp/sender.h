#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/byte_stream.h"
#include "protocol/tcp/congestion.h"
#include "protocol/tcp/host.h"
#include "protocol/tcp/ring.h"
#include "protocol/tcp/scoreboard.h"
#include "protocol/tcp/segment.h"
#include "protocol/tcp/stream_buffer.h"
#include "protocol/time.h"

namespace verbsd::tcp {

// The sending half of a connection: it segments the stream, and decides what to send and when.
class Sender {
 public:
  // Bounds the scoreboard, and what small segments can put in a peer's receive ring.
  static constexpr size_t kMaxSegments = 384;

  // `first` is ISS + 1. `smss` excludes the options that every segment carries.
  Sender(Host& host, Seq first, int64_t smss, uint8_t shift, bool sack);
  // Starts sending. `segment` is the one that completed the handshake.
  void Start(Seq seq, const Segment& segment, std::optional<Duration> rtt, bool syn_was_lost);

  // Returns the bytes accepted. A write that fits in one segment is taken whole or not at all.
  size_t Write(Bytes bytes);
  bool has_room() const;
  void QueueFin() { fin_queued_ = true; }

  // The ACK acceptability test of RFC 5961 5.2.
  bool IsAcceptable(Seq ack) const { return una_ - max_window_ <= ack && ack <= nxt_; }
  // Takes a segment with an acceptable ACK. `echo_age` is the age of the timestamp it echoes.
  void OnAck(Time now, Seq seq, const Segment& segment, std::optional<Duration> echo_age);

  // Returns the next segment, and records it as sent. It carries the FIN if it goes past end(). An
  // empty one is a zero-window probe.
  std::optional<Range> Next(Time now);
  void Load(Seq at, MutableBytes out) const { buffer_.Load(at, out); }

  bool HasTimedOut(Time now) const { return now >= user_timeout_at_; }
  void OnTimer(Time now);
  Time deadline() const;

  Seq una() const { return una_; }
  Seq end() const { return end_; }
  // Returns the sequence number for a segment without data.
  Seq control_seq() const;
  int64_t smss() const { return smss_; }
  bool idle() const { return una_ >= end_ + fin_queued_; }
  bool fin_acknowledged() const { return una_ > end_; }

  ByteStream::Statistics statistics() const {
    return {.acknowledged = static_cast<uint64_t>(una_),
            .in_flight = static_cast<uint64_t>(flight_size()),
            .has_unsent = nxt_ < end_,
            .is_window_closed = window_end_ - una_ < smss_};
  }

  void ShrinkToFit();
  void set_host(Host& host);

 private:
  enum class Phase : uint8_t { kOpen, kFastRecovery, kAfterTimeout };
  // A segment that Next returns regardless of the congestion window.
  enum class Forced : uint8_t { kNone, kRetransmission, kLossProbe, kWindowProbe };

  struct Timing {
    Seq end;
    Time sent;
  };

  int64_t buffer_limit() const;
  int64_t flight_size() const { return nxt_ - una_; }
  bool FitsCwnd(Range segment);
  std::optional<Range> Unsent(bool override_sws) const;
  std::optional<Range> NextForced(Time now);
  Range SendNew(Time now, Range segment);
  Range Retransmit(Range segment);
  void ArmLossProbe(Time now);

  void OnNewAck(Time now, Seq ack, std::optional<Duration> echo_age);
  void OnDuplicateAck();
  void OnSack(Time now, const SackBlocks& blocks);
  void OnLossProbeAck(Seq ack, const Segment& segment, bool duplicate);
  void UpdateWindow(Seq seq, Seq ack, int64_t window);
  void EnterRecovery();
  void OnProbeTimeout();
  void OnRetransmissionTimeout(Time now);

  Host* host_;
  int64_t smss_;
  uint8_t shift_;  // Snd.Wind.Shift
  bool sack_;

  StreamBuffer buffer_;
  Ring<Seq> segment_ends_;  // Where each unsent segment ends.
  Seq una_;                 // SND.UNA
  Seq nxt_;                 // SND.NXT
  Seq end_;                 // The end of the data that the user has written.
  bool fin_queued_ = false;

  Seq window_end_;          // SND.UNA + SND.WND
  Seq wl1_ = 0;             // SND.WL1
  int64_t max_window_ = 0;  // MAX.SND.WND

  Scoreboard scoreboard_;
  Congestion congestion_;
  Seq cwnd_full_at_;  // SND.NXT when the congestion window last held a segment back.
  Phase phase_ = Phase::kOpen;
  Seq recovery_point_ = 0;
  size_t dup_acks_ = 0;  // Counted only for a peer without SACK.
  Forced forced_ = Forced::kNone;

  Rto rto_;
  std::optional<Timing> timing_;
  Time last_sent_{};
  Time retransmit_at_ = kNever;
  Time persist_at_ = kNever;
  Duration persist_interval_{};
  Time user_timeout_at_ = kNever;

  Time probe_at_ = kNever;
  bool probed_ = false;           // A loss probe was sent, and nothing has been acknowledged since.
  std::optional<Seq> probe_end_;  // TLP.end_seq, of a probe that was a retransmission.
};

}  // namespace verbsd::tcp
