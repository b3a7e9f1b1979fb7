#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "protocol/tcp/ring.h"
#include "protocol/tcp/sequence.h"

namespace verbsd::tcp {

// The segments from SND.UNA to SND.NXT, and what is known of each (RFC 6675). A segment is sent
// again with the bounds that it had, so its records stay aligned.
class Scoreboard {
 public:
  static constexpr size_t kDupThresh = 3;

  void Add(Range segment);
  // Returns how many segments that covers whole.
  size_t Acknowledge(Seq ack);
  // Update(). True if the block says something new.
  bool Sack(Range block);

  // IsLost(): marks the segments that have `threshold` SACKed ones above them.
  void FindLosses(size_t threshold);
  // Marks the retransmissions that later data has overtaken. True if one left at or after `since`.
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
  enum class Fate : uint8_t { kSent, kLost, kRetransmitted, kSacked };

  struct Entry : Range {
    Fate fate = Fate::kSent;
    Seq retransmitted_at = 0;  // SND.NXT at the time.
  };

  Ring<Entry>::iterator FirstFrom(Seq seq);
  void Tally(const Entry& entry, int sign);
  void SetFate(Entry& entry, Fate fate);

  Ring<Entry> entries_;
  int64_t pipe_ = 0;
  size_t sacked_ = 0;
  size_t lost_ = 0;
};

}  // namespace verbsd::tcp
