#include "protocol/tcp/scoreboard.h"

#include <algorithm>

namespace verbsd::tcp {

void Scoreboard::Add(Range segment) {
  entries_.Append({segment});
  UpdateTotals(entries_.back(), +1);
}

size_t Scoreboard::Acknowledge(Seq ack) {
  size_t count = 0;
  for (; !entries_.empty() && entries_.front().begin < ack; ++count) {
    Entry& first = entries_.front();
    UpdateTotals(first, -1);
    if (ack < first.end) {
      first.begin = ack;
      UpdateTotals(first, +1);
      break;
    }
    entries_.pop_front();
  }
  return count;
}

bool Scoreboard::Sack(Range block) {
  const size_t before = sacked_;
  for (auto it = FirstFrom(block.begin); it != entries_.end() && it->end <= block.end; ++it) {
    SetStatus(*it, Status::kSacked);
  }
  return sacked_ != before;
}

void Scoreboard::FindLosses(size_t threshold) {
  size_t above = sacked_;
  for (auto it = entries_.begin(); above >= threshold; ++it) {
    if (it->status == Status::kSacked) --above;
    if (it->status == Status::kSent) SetStatus(*it, Status::kLost);
  }
}

// RFC 6675 leaves these to the RTO. This detects them as RACK does (RFC 8985), but by send order.
bool Scoreboard::FindLostRetransmissions(Seq since) {
  bool found = false;
  std::optional<Seq> highest_sacked;
  for (auto it = entries_.rbegin(); it != entries_.rend(); ++it) {
    if (it->status == Status::kSacked && !highest_sacked) highest_sacked = it->begin;
    if (it->status == Status::kRetransmitted && highest_sacked >= it->retransmitted_at) {
      SetStatus(*it, Status::kLost);
      found |= it->retransmitted_at >= since;
    }
  }
  return found;
}

void Scoreboard::MarkFirstLost() {
  if (entries_.front().status == Status::kSent) SetStatus(entries_.front(), Status::kLost);
}

void Scoreboard::MarkAllLost() {
  for (Entry& entry : entries_) SetStatus(entry, Status::kLost);
}

std::optional<Range> Scoreboard::FirstLost() const {
  if (lost_ == 0) return std::nullopt;
  return *std::ranges::find(entries_, Status::kLost, &Entry::status);
}

std::optional<Range> Scoreboard::LastUnsacked() const {
  for (auto it = entries_.rbegin(); it != entries_.rend(); ++it) {
    if (it->status != Status::kSacked) return *it;
  }
  return std::nullopt;
}

void Scoreboard::OnRetransmit(Range segment) {
  Entry& entry = *FirstFrom(segment.begin);
  SetStatus(entry, Status::kRetransmitted);
  entry.retransmitted_at = entries_.back().end;
}

Ring<Scoreboard::Entry>::iterator Scoreboard::FirstFrom(Seq seq) {
  return std::partition_point(entries_.begin(), entries_.end(),
                              [seq](const Entry& entry) { return entry.begin < seq; });
}

void Scoreboard::UpdateTotals(const Entry& entry, int sign) {
  if (entry.status == Status::kSacked) {
    sacked_ += sign;
  } else if (entry.status == Status::kLost) {
    lost_ += sign;
  } else {
    pipe_ += sign * entry.size();
  }
}

void Scoreboard::SetStatus(Entry& entry, Status status) {
  UpdateTotals(entry, -1);
  entry.status = status;
  UpdateTotals(entry, +1);
}

}  // namespace verbsd::tcp
