#include "datapath/stream/captured_stream.h"

#include "datapath/stream/iwarp_qp.h"

namespace verbsd::datapath {

size_t CapturedStream::Read(MutableBytes out) {
  const size_t count = stream_->Read(out);
  Record(false, out.first(count));
  return count;
}

size_t CapturedStream::Write(Bytes bytes) {
  const size_t count = stream_->Write(bytes);
  Record(true, bytes.first(count));
  return count;
}

void CapturedStream::HandTo(IwarpQp& qp) {
  stream_->HandTo(qp);
  qp_ = qp.subject();
  capture_ = &qp.context().capture();
  Record(initiator_, std::exchange(request_, {}));
  Record(!initiator_, std::exchange(reply_, {}));
}

void CapturedStream::Record(bool sent, Bytes bytes) {
  constexpr size_t kLargestPiece = 60000;  // Each piece must fit an IP datagram.
  if (capture_ == nullptr) {
    // A stream that never gets a QP may go on past its frames.
    std::vector<uint8_t>& frame = sent == initiator_ ? request_ : reply_;
    if (frame.size() + bytes.size() <= kLargestPiece) Append(frame, bytes);
    return;
  }
  // A connection within one device is recorded once, at the initiator.
  const bool for_device = initiator_ || position_.local != position_.remote;
  while (!bytes.empty()) {
    const Bytes piece = bytes.first(std::min(bytes.size(), kLargestPiece));
    if (capture_->is_on()) capture_->OnStream(qp_, for_device, sent, position_, piece);
    (sent ? position_.sent : position_.received) += static_cast<uint32_t>(piece.size());
    bytes = bytes.subspan(piece.size());
  }
}

}  // namespace verbsd::datapath
