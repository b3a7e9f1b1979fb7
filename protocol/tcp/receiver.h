#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/tcp/host.h"
#include "protocol/tcp/segment.h"
#include "protocol/tcp/sequence.h"
#include "protocol/tcp/stream_buffer.h"
#include "protocol/time.h"

namespace verbsd::tcp {

// The receiving half of a connection: reassembly, the window, and when and what to acknowledge.
class Receiver {
 public:
  // Bounds the work that a peer can cause with scattered bytes.
  static constexpr size_t kMaxIslands = 128;
  static constexpr Duration kAckDelay = 10ms;

  // The least shift that lets the window field describe a buffer.
  static uint8_t ShiftFor(uint32_t buffer_size);

  // `first` is IRS + 1.
  Receiver(Host& host, Seq first, int64_t mss, bool window_scaling);

  // RFC 9293 3.10.7.4, but it also passes what only touches the window. So a closed window still
  // lets ACKs in, as that section asks.
  bool IsAcceptable(Range segment) const { return segment.end >= nxt_ && segment.begin <= edge_; }
  // Takes the text and FIN of an acceptable segment. True if the peer needs an ACK for this very
  // segment, since it was not the one expected (RFC 5681 4.2).
  bool Accept(Time now, Seq seq, Bytes text, bool fin);
  // Has the next ACK say that this came twice, if it did (RFC 2883).
  void NoteDuplicate(Range text);

  size_t Read(MutableBytes out);
  // Acknowledges and forgets all text, past and future.
  void Discard();

  // Fills in the acknowledgment and window, and up to `max_blocks` SACK blocks.
  void Acknowledge(Segment& segment, size_t max_blocks);
  // When an ACK must leave, if no data has carried one.
  Time ack_deadline() const { return ack_deadline_; }
  void AckSoon() { ack_deadline_ = Time::min(); }

  Seq nxt() const { return nxt_; }
  Seq last_ack_sent() const { return last_ack_sent_; }
  size_t readable() const { return nxt_ - ended_ - read_; }
  bool ended() const { return ended_; }
  bool has_blocks() const { return !islands_.empty() || !duplicate_.empty(); }

  void ShrinkToFit();
  void set_host(Host& host);

 private:
  bool AddIsland(Range range);
  void Advance(Seq to);
  void Consume(size_t size);
  bool CanOpenWindow() const;

  Host* host_;
  int64_t mss_;
  int64_t capacity_;
  uint8_t shift_;  // Rcv.Wind.Shift

  StreamBuffer buffer_;
  Seq read_;  // The next byte for the user.
  Seq nxt_;   // RCV.NXT
  Seq edge_;  // RCV.NXT + RCV.WND
  // What lies beyond a gap, the latest to grow first. No two touch.
  std::vector<Range> islands_;
  Range duplicate_;
  std::optional<Seq> fin_;
  bool ended_ = false;  // RCV.NXT has passed the FIN.
  bool discarding_ = false;

  Seq last_ack_sent_;
  Time ack_deadline_ = kNever;
};

}  // namespace verbsd::tcp
