#pragma once

#include <functional>
#include <span>
#include <vector>

#include "daemon/verbsctl/commands.h"
#include "datapath/capture/capture_ring.h"
#include "datapath/os/posix.h"

namespace verbsd::verbsctl {

// Reads the shared-memory rings to which the daemon's workers copy packets and trace records.
class CaptureReader {
 public:
  using Visitor = std::function<void(const datapath::CaptureRecord&, Bytes body)>;

  // Starts a capture, with `filter` narrowed to the device, --qp and --pid of `options`.
  CaptureReader(const Options& options, datapath::CaptureFilter filter);

  // Visits records, oldest first, until --count, --duration or a signal stops it. A packet starts
  // at its IP header. Calls `flush` whenever the rings are empty. Returns the exit status.
  int Follow(const Visitor& visit, const std::function<void()>& flush);

 private:
  // Returns false if the rings are empty or --count has been reached.
  bool VisitNext(const Visitor& visit);

  uint64_t max_records_;
  Time deadline_ = kNever;
  uint64_t visited_ = 0;
  UniqueFd connection_;
  Mapping mapping_;
  std::span<datapath::CaptureRing> rings_;
  std::vector<uint8_t> body_;
};

}  // namespace verbsd::verbsctl
