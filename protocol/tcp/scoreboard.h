#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/tcp/ring.h"
#include "protocol/tcp/segment.h"

namespace verbsd::tcp {

// The SACK scoreboard (RFC 6675): the status of each segment from SND.UNA to SND.NXT. A segment is
// retransmitted with its original bounds, so its FPDUs stay aligned.
class Scoreboard {
 public:
  static constexpr size_t kDupThresh = 3;

  void Add(Range segment);
  // Returns the number of segments that `ack` covers completely.
  size_t Acknowledge(Seq ack);
  // Update(): returns true if the block SACKs a segment for the first time.
  bool Sack(Range block);

  // IsLost(): marks the segments that have `threshold` SACKed ones above them.
  void FindLosses(size_t threshold);
  // Marks a retransmission lost if data sent after it has been SACKed. Returns true if one of those
  // was sent when SND.NXT was at least `since`.
  bool FindLostRetransmissions(Seq since);
  void MarkFirstLost();
  // Also forgets what was SACKed, since the receiver may have reneged (RFC 2018 8).
  void MarkAllLost();

  // Rule 1 of NextSeg().
  std::optional<Range> FirstLost() const;
  std::optional<Range> LastUnsacked() const;
  void OnRetransmit(Range segment);

  size_t size() const { return entries_.size(); }
  size_t sacked() const { return sacked_; }
  // SetPipe(): the bytes that are taken to be in the network.
  int64_t pipe() const { return pipe_; }

  void ShrinkToFit() { entries_.ShrinkToFit(); }

 private:
  enum class Status : uint8_t { kSent, kLost, kRetransmitted, kSacked };

  struct Entry : Range {
    Status status = Status::kSent;
    Seq retransmitted_at = 0;  // The value of SND.NXT at the retransmission.
  };

  Ring<Entry>::iterator FirstFrom(Seq seq);
  void UpdateTotals(const Entry& entry, int sign);
  void SetStatus(Entry& entry, Status status);

  Ring<Entry> entries_;
  int64_t pipe_ = 0;
  size_t sacked_ = 0;
  size_t lost_ = 0;
};

}  // namespace verbsd::tcp
