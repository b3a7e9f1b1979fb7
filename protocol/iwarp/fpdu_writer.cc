#include "protocol/iwarp/fpdu_writer.h"

#include <utility>

#include "protocol/assert.h"

namespace verbsd::iwarp {

FpduWriter::FpduWriter(ByteStream& stream, Scratch& scratch, PortCounters& counters,
                       wire::Framing framing, Bytes preamble)
    : stream_(stream),
      scratch_(scratch),
      counters_(counters),
      framing_(framing),
      preamble_size_(preamble.size()),
      added_(preamble.size()),
      backlog_(preamble.begin(), preamble.end()) {}

void FpduWriter::AlignWithSegments() {
  aligns_ = true;
  stream_.EndSegmentsWithWrites();
}

void FpduWriter::BeginTurn(size_t max_bytes) {
  // The last turn left no backlog, so the stream is keeping up.
  if (backlog_.empty()) backlog_.shrink_to_fit();
  Flush();
  turn_end_ = added_ + max_bytes;
  segment_size_ = stream_.segment_size();
  max_ulpdu_ = wire::MaxUlpduSize(framing_, segment_size_);
}

void FpduWriter::Flush() {
  Bytes fresh = Bytes(scratch_.outgoing).first(std::exchange(staged_, 0));
  if (transit_ != nullptr && transit_->is_blocked()) return Append(backlog_, fresh);
  if (!backlog_.empty()) DropFront(backlog_, stream_.Write(backlog_));
  if (backlog_.empty() && !fresh.empty()) fresh = fresh.subspan(stream_.Write(fresh));
  Append(backlog_, fresh);
}

void FpduWriter::Add(const wire::Segment& header, Bytes payload) {
  std::ranges::copy(payload, BeginFpdu(header).begin());
  FinishFpdu(header, payload.size());
}

MutableBytes FpduWriter::BeginFpdu(const wire::Segment& header) {
  return wire::EmitSegmentHeader(
      header, MutableBytes(scratch_.outgoing).subspan(staged_ + wire::kFpduHeaderSize));
}

void FpduWriter::FinishFpdu(const wire::Segment& header, size_t payload_size) {
  const size_t ulpdu_size = header.header_size() + payload_size;
  const size_t size = wire::SealFpdu(framing_, position(), ulpdu_size,
                                     MutableBytes(scratch_.outgoing).subspan(staged_));
  if (transit_ != nullptr && transit_->Add(transit_->now(), header.opcode, size)) {
    wire::CorruptFpdu(MutableBytes(scratch_.outgoing).subspan(staged_), ulpdu_size);
  }
  staged_ += size;
  added_ += size;
  ++fpdus_;
  VERBSD_ASSERT(staged_ <= scratch_.outgoing.size());
  counters_.Add(PortCounter::kSentPkts);
  counters_.Add(PortCounter::kSentBytes, size);
  // Departure from RFC 5044, 5.1: to save system calls, a turn is one write unless the stream or
  // the peer calls for alignment. FPDUs that fill their segments stay aligned within a write.
  if (stream_.preserves_write_boundaries() || (aligns_ && size != segment_size_)) Flush();
}

}  // namespace verbsd::iwarp
