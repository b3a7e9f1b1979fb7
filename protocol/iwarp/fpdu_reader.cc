#include "protocol/iwarp/fpdu_reader.h"

#include <algorithm>

namespace verbsd::iwarp {

size_t FpduReader::BeginTurn(size_t max_bytes) {
  unparsed_ = leftover_;
  if (!needs_more_) return 0;
  const MutableBytes buffer = scratch_.incoming.bytes();
  const size_t count = stream_.Read(buffer.subspan(leftover_.size(), max_bytes));
  if (count == 0) return 0;
  std::ranges::copy(leftover_, buffer.begin());
  unparsed_ = buffer.first(leftover_.size() + count);
  leftover_.clear();
  return count;
}

wire::Fpdu FpduReader::Peek() {
  const wire::Fpdu fpdu = wire::ParseFpdu(framing_, position_, unparsed_, scratch_.unmarked);
  needs_more_ = fpdu.status == wire::Fpdu::Status::kIncomplete;
  return fpdu;
}

void FpduReader::Pop(const wire::Fpdu& fpdu) {
  position_ += fpdu.size;
  unparsed_ = unparsed_.subspan(fpdu.size);
}

void FpduReader::Corrupt(const wire::Fpdu& fpdu) {
  wire::CorruptFpdu({const_cast<uint8_t*>(unparsed_.data()), fpdu.size}, fpdu.ulpdu.size());
}

void FpduReader::EndTurn() {
  if (leftover_.empty()) {
    Append(leftover_, unparsed_);
  } else {
    DropFront(leftover_, leftover_.size() - unparsed_.size());
  }
  if (needs_more_ && leftover_.capacity() > wire::kMaxFpduSize) leftover_.shrink_to_fit();
}

}  // namespace verbsd::iwarp
