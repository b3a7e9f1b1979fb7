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

void FpduWriter::BeginTurn(size_t max_bytes) {
  // The last turn left no backlog, so the stream is keeping up.
  if (backlog_.empty()) backlog_.shrink_to_fit();
  Flush();
  turn_end_ = added_ + max_bytes;
  max_ulpdu_ = wire::MaxUlpduSize(framing_, stream_.segment_size());
}

void FpduWriter::Flush() {
  if (!backlog_.empty()) DropFront(backlog_, stream_.Write(backlog_));
  Bytes fresh = Bytes(scratch_.outgoing).first(std::exchange(staged_, 0));
  if (backlog_.empty() && !fresh.empty()) fresh = fresh.subspan(stream_.Write(fresh));
  Append(backlog_, fresh);
}

void FpduWriter::Add(const wire::Segment& header, Bytes payload) {
  std::ranges::copy(payload, BeginFpdu(header).begin());
  FinishFpdu(header.header_size() + payload.size());
}

MutableBytes FpduWriter::BeginFpdu(const wire::Segment& header) {
  return wire::EmitSegmentHeader(
      header, MutableBytes(scratch_.outgoing).subspan(staged_ + wire::kFpduHeaderSize));
}

void FpduWriter::FinishFpdu(size_t ulpdu_size) {
  const size_t size = wire::SealFpdu(framing_, position(), ulpdu_size,
                                     MutableBytes(scratch_.outgoing).subspan(staged_));
  staged_ += size;
  added_ += size;
  VERBSD_ASSERT(staged_ <= scratch_.outgoing.size());
  counters_.Add(PortCounter::kSentPkts);
  counters_.Add(PortCounter::kSentBytes, size);
  // Departure from RFC 5044, 5.1: FPDUs are aligned with TCP segments only on a stream that
  // preserves write boundaries. Any other gets one write for a turn, to save system calls.
  if (stream_.preserves_write_boundaries()) Flush();
}

}  // namespace verbsd::iwarp
