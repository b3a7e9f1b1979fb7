#include "datapath/stream/captured_stream.h"

#include "datapath/stream/iwarp_qp.h"

namespace verbsd::datapath {
namespace {

// So that each piece fits an IP datagram.
constexpr size_t kLargestPiece = 60000;

}  // namespace

size_t CapturedStream::Read(MutableBytes out) {
  const size_t count = stream_->Read(out);
  Show(false, out.first(count));
  return count;
}

size_t CapturedStream::Write(Bytes bytes) {
  const size_t count = stream_->Write(bytes);
  Show(true, bytes.first(count));
  return count;
}

void CapturedStream::HandTo(IwarpQp& qp) {
  stream_->HandTo(qp);
  qp_ = qp.subject();
  capture_ = &qp.context().capture();
  Show(initiator_, std::exchange(request_, {}));
  Show(!initiator_, std::exchange(reply_, {}));
}

void CapturedStream::Show(bool sent, Bytes bytes) {
  if (capture_ == nullptr) {
    std::vector<uint8_t>& frame = sent == initiator_ ? request_ : reply_;
    frame.insert(frame.end(), bytes.begin(), bytes.end());
    return;
  }
  // A connection within one device is shown once, from the end that began it.
  const bool for_device = initiator_ || place_.local != place_.remote;
  while (!bytes.empty()) {
    const Bytes piece = bytes.first(std::min(bytes.size(), kLargestPiece));
    if (capture_->is_on()) capture_->OnStream(qp_, for_device, sent, place_, piece);
    (sent ? place_.sent : place_.received) += static_cast<uint32_t>(piece.size());
    bytes = bytes.subspan(piece.size());
  }
}

}  // namespace verbsd::datapath
