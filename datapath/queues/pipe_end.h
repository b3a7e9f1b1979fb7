#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "datapath/os/carriers.h"
#include "datapath/os/posix.h"
#include "protocol/bytes.h"
#include "protocol/failure.h"

namespace verbsd::datapath {

// The daemon's end of a pipe that a client reads. Every operation on a pipe takes its lock, even if
// it is non-blocking, and the reader can hold that without limit: in a splice to a full socket, or
// in a page fault. So each is a BlockingCall, and while one is stalled the others do nothing.
class PipeEnd {
 public:
  PipeEnd(UniqueFd write_end, Carriers& carriers);
  PipeEnd(PipeEnd&&) = delete;
  ~PipeEnd();

  int fd() const;

  // Writes at most PIPE_BUF bytes atomically, and grows the pipe if needed. A failure is an errno.
  // A write that stalls counts as made, and TakeLateBytes returns its bytes if they find no room.
  Failure<int> Write(Bytes bytes);
  // These two return nothing during a stall.
  std::optional<size_t> UnreadBytes();
  // Empties the pipe. If that stalls, TakeLateBytes will return the bytes.
  std::optional<std::vector<uint8_t>> ReadBack();
  // The result is empty unless a stalled Write or ReadBack has ended.
  std::vector<uint8_t> TakeLateBytes();
  bool has_late_bytes() const { return has_late_bytes_; }

 private:
  struct Call;
  enum class Operation : uint8_t { kWrite, kCount, kReadBack };

  bool is_stalled() const;
  bool Make(Operation operation);

  Carriers& carriers_;
  std::shared_ptr<Call> call_;
  bool has_late_bytes_ = false;
};

}  // namespace verbsd::datapath
