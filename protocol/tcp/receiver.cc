#include "protocol/tcp/receiver.h"

#include <algorithm>

namespace verbsd::tcp {
namespace {

constexpr int64_t kMaxUnscaled = UINT16_MAX;

SackBlock BlockOf(Range range) { return {WireSeq(range.begin), WireSeq(range.end)}; }

}  // namespace

uint8_t Receiver::ShiftFor(uint32_t buffer_size) {
  uint8_t shift = 0;
  while (buffer_size >> shift > kMaxUnscaled) ++shift;
  return shift;
}

Receiver::Receiver(Host& host, Seq first, int64_t mss, bool window_scaling)
    : host_(&host),
      mss_(mss),
      capacity_(host.settings.receive_buffer),
      shift_(window_scaling ? ShiftFor(host.settings.receive_buffer) : 0),
      buffer_(host.pages, first),
      read_(first),
      nxt_(first),
      window_end_(first + std::min(capacity_, kMaxUnscaled)),  // Our SYN advertised this.
      last_ack_sent_(first) {
  capacity_ = std::min(capacity_, kMaxUnscaled << shift_);
}

bool Receiver::Accept(Time now, Seq seq, Bytes text, bool fin) {
  const Range whole{seq, seq + std::ssize(text)};
  NoteDuplicate(whole);
  if (ended_) return true;
  if (fin && whole.end <= window_end_) fin_ = whole.end;

  const Seq expected = nxt_;
  const bool had_gap = !out_of_order_.empty();
  if (seq > expected) host_->counters.Add(PortCounter::kTcpOutOfOrder);
  if (const Range fresh{std::max(seq, nxt_), std::min(whole.end, window_end_)}; !fresh.empty()) {
    if (fresh.begin == nxt_) {
      Advance(fresh.end);
    } else if (!AddOutOfOrder(fresh)) {
      host_->counters.Add(PortCounter::kDropTcpReassembly);
      return true;
    }
    buffer_.Store(fresh.begin, text.subspan(fresh.begin - seq, fresh.size()));
  }
  if (fin_ == nxt_) {
    ended_ = true;
    window_end_ = std::max(window_end_, ++nxt_);
    out_of_order_.clear();
  }
  if (discarding_) Consume(readable());

  // The ACK is delayed only for a single in-order segment.
  if (had_gap || ended_ || whole.end > window_end_ || ack_deadline_ != kNever) {
    AckSoon();
  } else {
    ack_deadline_ = now + kAckDelay;
  }
  return nxt_ == expected || !duplicate_.empty();
}

void Receiver::NoteDuplicate(Range text) {
  duplicate_ = {text.begin, std::min(text.end, nxt_)};
  for (const Range& block : out_of_order_) {
    if (block.begin <= text.begin && text.end <= block.end) duplicate_ = text;
  }
}

bool Receiver::AddOutOfOrder(Range range) {
  const Range added = range;
  std::erase_if(out_of_order_, [&](const Range& block) {
    if (block.end < added.begin || added.end < block.begin) return false;
    range = {std::min(range.begin, block.begin), std::max(range.end, block.end)};
    return true;
  });
  if (out_of_order_.size() == kMaxOutOfOrderBlocks) return false;
  out_of_order_.insert(out_of_order_.begin(), range);
  return true;
}

void Receiver::Advance(Seq to) {
  nxt_ = to;
  std::erase_if(out_of_order_, [&](const Range& block) {
    if (block.begin > to) return false;
    nxt_ = std::max(nxt_, block.end);
    return true;
  });
}

size_t Receiver::Read(MutableBytes out) {
  out = out.first(std::min(out.size(), readable()));
  buffer_.Load(read_, out);
  Consume(out.size());
  return out.size();
}

void Receiver::Discard() {
  discarding_ = true;
  Consume(readable());
}

void Receiver::Consume(size_t size) {
  read_ += static_cast<Seq>(size);
  buffer_.ReleaseBefore(read_);
  // While half the window is open, the window update can wait for the next ACK.
  if (!ended_ && window_end_ - nxt_ <= capacity_ / 2 && CanOpenWindow()) AckSoon();
}

// The receiver's silly window syndrome (SWS) avoidance (RFC 9293 3.8.6.2.2).
bool Receiver::CanOpenWindow() const {
  return read_ + capacity_ - window_end_ >= std::min(capacity_ / 2, mss_);
}

void Receiver::Acknowledge(Segment& segment, size_t max_blocks) {
  if (CanOpenWindow()) window_end_ = read_ + capacity_;
  segment.flags |= kAck;
  segment.ack = WireSeq(nxt_);
  segment.window = static_cast<uint16_t>((window_end_ - nxt_) >> shift_);

  if (!duplicate_.empty() && max_blocks > 0) segment.sack.push_back(BlockOf(duplicate_));
  for (size_t i = 0; i < out_of_order_.size() && segment.sack.size() < max_blocks; ++i) {
    segment.sack.push_back(BlockOf(out_of_order_[i]));
  }
  duplicate_ = {};
  last_ack_sent_ = nxt_;
  ack_deadline_ = kNever;
}

void Receiver::ShrinkToFit() {
  buffer_.ShrinkToFit();
  out_of_order_.shrink_to_fit();
}

void Receiver::set_host(Host& host) {
  host_ = &host;
  buffer_.set_pool(host.pages);
}

}  // namespace verbsd::tcp
