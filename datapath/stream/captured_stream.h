#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "datapath/capture/capture.h"
#include "datapath/stream/stream.h"

namespace verbsd::datapath {

// Wraps any stream, and copies its bytes to its worker's capture. No worker has the stream during
// MPA's startup, so the MPA request and reply are kept, and recorded once a QP takes it over.
class CapturedStream final : public Stream {
 public:
  CapturedStream(std::unique_ptr<Stream> stream, const StreamPosition& ends, bool initiator)
      : stream_(std::move(stream)), position_(ends), initiator_(initiator) {}

  size_t Read(MutableBytes out) override;
  size_t Write(Bytes bytes) override;
  void HandTo(IwarpQp& qp) override;

  void LeaveQp() override { stream_->LeaveQp(); }
  void Shutdown() override { stream_->Shutdown(); }
  void Abort() override { stream_->Abort(); }
  Condition condition() const override { return stream_->condition(); }
  int error() const override { return stream_->error(); }
  Statistics statistics() const override { return stream_->statistics(); }
  size_t segment_size() const override { return stream_->segment_size(); }
  bool preserves_write_boundaries() const override { return stream_->preserves_write_boundaries(); }
  void EndSegmentsWithWrites() override { stream_->EndSegmentsWithWrites(); }
  int startup_fd() const override { return stream_->startup_fd(); }

 private:
  void Record(bool sent, Bytes bytes);

  std::unique_ptr<Stream> stream_;
  StreamPosition position_;
  bool initiator_;
  Capture::Subject qp_{};
  Capture* capture_ = nullptr;
  std::vector<uint8_t> request_;
  std::vector<uint8_t> reply_;
};

}  // namespace verbsd::datapath
