#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/tcp/congestion.h"
#include "protocol/tcp/host.h"
#include "protocol/tcp/ring.h"
#include "protocol/tcp/rto.h"
#include "protocol/tcp/scoreboard.h"
#include "protocol/tcp/segment.h"
#include "protocol/tcp/sequence.h"
#include "protocol/tcp/stream_buffer.h"
#include "protocol/time.h"

namespace verbsd::tcp {

// The sending half of a connection: cuts the stream into segments, and says which to send when.
class Sender {
 public:
  // Bounds the scoreboard, and what small segments can put in a peer's receive ring.
  static constexpr size_t kMaxSegments = 384;

  // What the handshake settled.
  struct Terms {
    Seq first;      // ISS + 1
    int64_t smss;   // Less the options that every segment has.
    uint8_t shift;  // Snd.Wind.Shift
    bool sack;
  };

  Sender(Host& host, const Terms& terms);
  // The handshake is over, with that segment.
  void Start(Seq seq, const Segment& segment, std::optional<Duration> rtt, bool syn_was_lost);

  // Takes all of what fits a segment or none, and never divides it between two.
  size_t Write(Bytes bytes);
  // Whether a Write is worth trying again.
  bool has_room() const;
  // Queues the FIN.
  void Finish() { finishing_ = true; }

  // RFC 5961 5.2.
  bool IsAcceptable(Seq ack) const { return una_ - max_window_ <= ack && ack <= nxt_; }
  // Takes a segment with an acceptable ACK. `echo_age` is the age of the timestamp it echoes.
  void OnAck(Time now, Seq seq, const Segment& segment, std::optional<Duration> echo_age);

  // The next segment, which is then taken as sent. It has the FIN if it goes past end(). An empty
  // one is a window probe.
  std::optional<Range> Next(Time now);
  void Load(Seq at, MutableBytes out) const { buffer_.Load(at, out); }

  bool HasTimedOut(Time now) const { return now >= give_up_at_; }
  void OnTimer(Time now);
  Time deadline() const;

  Seq una() const { return una_; }
  Seq end() const { return end_; }
  // The number for a segment that has no text.
  Seq control_seq() const;
  int64_t smss() const { return smss_; }
  bool idle() const { return una_ >= end_ + finishing_; }
  bool fin_acknowledged() const { return una_ > end_; }

  void ShrinkToFit();
  void set_host(Host& host);

 private:
  enum class Phase : uint8_t { kOpen, kFastRecovery, kAfterTimeout };
  // A segment that the next turn sends whatever the windows say.
  enum class Urgent : uint8_t { kNone, kRetransmission, kLossProbe, kWindowProbe };

  struct Timing {
    Seq end;
    Time sent;
  };

  int64_t buffer_limit() const;
  int64_t flight_size() const { return nxt_ - una_; }
  bool FitsCwnd(Range segment);
  std::optional<Range> Unsent(bool allow_silly) const;
  std::optional<Range> NextUrgent(Time now);
  Range SendNew(Time now, Range segment);
  Range Retransmit(Range segment);
  void ArmLossProbe(Time now);

  void OnNewAck(Time now, Seq ack, std::optional<Duration> echo_age);
  void OnDuplicateAck();
  void OnSack(Time now, const SackBlocks& blocks);
  void JudgeLossProbe(Seq ack, const Segment& segment, bool duplicate);
  void UpdateWindow(Seq seq, Seq ack, int64_t window);
  void EnterRecovery();
  void OnProbeTimeout();
  void OnRetransmissionTimeout(Time now);

  Host* host_;
  int64_t smss_;
  uint8_t shift_;
  bool sack_;

  StreamBuffer buffer_;
  Ring<Seq> cuts_;  // Where each unsent segment ends.
  Seq una_;         // SND.UNA
  Seq nxt_;         // SND.NXT
  Seq end_;         // Of what has been written.
  bool finishing_ = false;

  Seq edge_;                // SND.UNA + SND.WND
  Seq wl1_ = 0;             // SND.WL1
  int64_t max_window_ = 0;  // MAX.SND.WND

  Scoreboard scoreboard_;
  Congestion congestion_;
  Seq cwnd_full_at_;  // SND.NXT when the congestion window last held a segment back.
  Phase phase_ = Phase::kOpen;
  Seq recovery_point_ = 0;
  size_t dup_acks_ = 0;  // Counted only for a peer without SACK.
  Urgent urgent_ = Urgent::kNone;

  Rto rto_;
  std::optional<Timing> timing_;
  Time last_sent_{};
  Time retransmit_at_ = kNever;
  Time persist_at_ = kNever;
  Duration persist_interval_{};
  Time give_up_at_ = kNever;

  Time probe_at_ = kNever;
  bool probed_ = false;           // And nothing has been delivered since.
  std::optional<Seq> probe_end_;  // TLP.end_seq, of a probe that was a retransmission.
};

}  // namespace verbsd::tcp
