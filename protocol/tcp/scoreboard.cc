#include "protocol/tcp/scoreboard.h"

#include <algorithm>

namespace verbsd::tcp {

void Scoreboard::Add(Range segment) {
  entries_.Append({segment});
  Tally(entries_.back(), +1);
}

size_t Scoreboard::Acknowledge(Seq ack) {
  size_t count = 0;
  for (; !entries_.empty() && entries_.front().begin < ack; ++count) {
    Entry& first = entries_.front();
    Tally(first, -1);
    if (ack < first.end) {
      first.begin = ack;
      Tally(first, +1);
      break;
    }
    entries_.pop_front();
  }
  return count;
}

bool Scoreboard::Sack(Range block) {
  const size_t before = sacked_;
  for (auto it = FirstFrom(block.begin); it != entries_.end() && it->end <= block.end; ++it) {
    SetFate(*it, Fate::kSacked);
  }
  return sacked_ != before;
}

void Scoreboard::FindLosses(size_t threshold) {
  size_t above = sacked_;
  for (auto it = entries_.begin(); above >= threshold; ++it) {
    if (it->fate == Fate::kSacked) --above;
    if (it->fate == Fate::kSent) SetFate(*it, Fate::kLost);
  }
}

// RFC 6675 leaves these to the timer. This is RACK's reasoning (RFC 8985), by order and not time.
bool Scoreboard::FindLostRetransmissions(Seq since) {
  bool found = false;
  std::optional<Seq> highest_sacked;
  for (auto it = entries_.rbegin(); it != entries_.rend(); ++it) {
    if (it->fate == Fate::kSacked && !highest_sacked) highest_sacked = it->begin;
    if (it->fate == Fate::kRetransmitted && highest_sacked >= it->retransmitted_at) {
      SetFate(*it, Fate::kLost);
      found |= it->retransmitted_at >= since;
    }
  }
  return found;
}

void Scoreboard::MarkFirstLost() {
  if (entries_.front().fate == Fate::kSent) SetFate(entries_.front(), Fate::kLost);
}

void Scoreboard::MarkAllLost() {
  for (Entry& entry : entries_) SetFate(entry, Fate::kLost);
}

std::optional<Range> Scoreboard::FirstLost() const {
  if (lost_ == 0) return std::nullopt;
  return *std::ranges::find(entries_, Fate::kLost, &Entry::fate);
}

std::optional<Range> Scoreboard::LastUnsacked() const {
  for (auto it = entries_.rbegin(); it != entries_.rend(); ++it) {
    if (it->fate != Fate::kSacked) return *it;
  }
  return std::nullopt;
}

void Scoreboard::OnRetransmit(Range segment) {
  Entry& entry = *FirstFrom(segment.begin);
  SetFate(entry, Fate::kRetransmitted);
  entry.retransmitted_at = entries_.back().end;
}

Ring<Scoreboard::Entry>::iterator Scoreboard::FirstFrom(Seq seq) {
  return std::partition_point(entries_.begin(), entries_.end(),
                              [seq](const Entry& entry) { return entry.begin < seq; });
}

void Scoreboard::Tally(const Entry& entry, int sign) {
  if (entry.fate == Fate::kSacked) {
    sacked_ += sign;
  } else if (entry.fate == Fate::kLost) {
    lost_ += sign;
  } else {
    pipe_ += sign * entry.size();
  }
}

void Scoreboard::SetFate(Entry& entry, Fate fate) {
  Tally(entry, -1);
  entry.fate = fate;
  Tally(entry, +1);
}

}  // namespace verbsd::tcp
