#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "protocol/tcp/host.h"
#include "protocol/tcp/segment.h"
#include "protocol/tcp/stream_buffer.h"
#include "protocol/time.h"

namespace verbsd::tcp {

// The receiving half of a connection: reassembly, the window, and when and what to acknowledge.
class Receiver {
 public:
  // Bounds the work that a peer can cause with scattered bytes.
  static constexpr size_t kMaxOutOfOrderBlocks = 128;
  static constexpr Duration kAckDelay = 10ms;

  // Returns the least window scale that lets the window field cover the buffer.
  static uint8_t ShiftFor(uint32_t buffer_size);

  // `first` is IRS + 1.
  Receiver(Host& host, Seq first, int64_t mss, bool window_scaling);

  // The acceptability test of RFC 9293 3.10.7.4. It also passes a segment that only touches the
  // window's edge, so that a zero window still admits ACKs, as that section requires.
  bool IsAcceptable(Range segment) const {
    return segment.end >= nxt_ && segment.begin <= window_end_;
  }
  // Takes the data and FIN of an acceptable segment. Returns true if it was out of order or a
  // duplicate, and so needs an immediate ACK (RFC 5681 4.2).
  bool Accept(Time now, Seq seq, Bytes text, bool fin);
  // Makes the next ACK carry a D-SACK block if `text` is a duplicate (RFC 2883).
  void NoteDuplicate(Range text);

  size_t Read(MutableBytes out);
  // Discards all data, now and from now on, but still acknowledges it.
  void Discard();

  // Fills in the acknowledgment and window, and up to `max_blocks` SACK blocks.
  void Acknowledge(Segment& segment, size_t max_blocks);
  // Returns the time to send a pure ACK, if no data has carried one by then.
  Time ack_deadline() const { return ack_deadline_; }
  void AckSoon() { ack_deadline_ = Time::min(); }

  Seq nxt() const { return nxt_; }
  Seq last_ack_sent() const { return last_ack_sent_; }
  size_t readable() const { return nxt_ - ended_ - read_; }
  bool ended() const { return ended_; }
  bool has_blocks() const { return !out_of_order_.empty() || !duplicate_.empty(); }

  void ShrinkToFit();
  void set_host(Host& host);

 private:
  bool AddOutOfOrder(Range range);
  void Advance(Seq to);
  void Consume(size_t size);
  bool CanOpenWindow() const;

  Host* host_;
  int64_t mss_;
  int64_t capacity_;
  uint8_t shift_;  // Rcv.Wind.Shift

  StreamBuffer buffer_;
  Seq read_;        // The next byte for the user.
  Seq nxt_;         // RCV.NXT
  Seq window_end_;  // RCV.NXT + RCV.WND
  // The blocks received beyond a gap, most recently changed first. No two are adjacent.
  std::vector<Range> out_of_order_;
  Range duplicate_;
  std::optional<Seq> fin_;
  bool ended_ = false;  // RCV.NXT has passed the FIN.
  bool discarding_ = false;

  Seq last_ack_sent_;
  Time ack_deadline_ = kNever;
};

}  // namespace verbsd::tcp
