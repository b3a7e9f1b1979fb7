#include "protocol/iwarp/fpdu_reader.h"

#include <algorithm>

namespace verbsd::iwarp {

size_t FpduReader::BeginTurn(size_t most) {
  unparsed_ = held_;
  if (!needs_more_) return 0;
  const MutableBytes buffer = scratch_.incoming;
  const size_t count = stream_.Read(buffer.subspan(held_.size(), most));
  if (count == 0) return 0;
  std::ranges::copy(held_, buffer.begin());
  unparsed_ = buffer.first(held_.size() + count);
  held_.clear();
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

void FpduReader::EndTurn() {
  if (held_.empty()) {
    Append(held_, unparsed_);
  } else {
    DropFront(held_, held_.size() - unparsed_.size());
  }
  if (needs_more_ && held_.capacity() > wire::kMaxFpduSize) held_.shrink_to_fit();
}

}  // namespace verbsd::iwarp
