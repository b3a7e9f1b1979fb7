#pragma once

#include <functional>
#include <span>
#include <vector>

#include "daemon/verbsctl/commands.h"
#include "datapath/capture/tap_ring.h"
#include "datapath/os/posix.h"

namespace verbsd::verbsctl {

// The reading end of the workers' taps.
class TapReader {
 public:
  using Visitor = std::function<void(const datapath::TapRecord&, Bytes body)>;

  // Narrows `filter` to the device, --qp and --pid. Follow will stop at --count and --duration.
  TapReader(const Options& options, datapath::TapFilter filter);

  // Visits records, oldest first, until it is time to stop or a signal comes. A packet comes as a
  // whole IP datagram. `flush` is called whenever there are no more for now. Returns the exit
  // status.
  int Follow(const Visitor& visit, const std::function<void()>& flush);

 private:
  // False if there was none.
  bool VisitNext(const Visitor& visit);

  uint64_t most_;
  Time end_ = kNever;
  uint64_t visited_ = 0;
  UniqueFd connection_;
  Mapping mapping_;
  std::span<datapath::TapRing> rings_;
  std::vector<uint8_t> body_;
};

}  // namespace verbsd::verbsctl
