#pragma once

#include <vector>

#include "daemon/diagnosis/path_facts.h"

namespace verbsd::daemon {

// Finds how long a datagram reaches a host, from the ICMP errors with which it refuses them.
//
// A host sends few of those: Linux allows each peer six, and then one a second. So a round goes out
// longest first, and its first answer is the one that matters. It ends with a size that is known
// to pass, since only an answer to that shows that the longer ones were lost.
class SizeSearch {
 public:
  // Unless it is `exact`, the search asks only whether `wanted` passes.
  SizeSearch(uint32_t wanted, bool exact) : wanted_(wanted), exact_(exact) {}

  // Returns the sizes to send, or none if the search is over.
  std::vector<uint32_t> NextRound();
  Duration round_time() const;
  void OnArrived(uint32_t size);

  bool is_settled() const;
  PathSizes result() const;

 private:
  static constexpr uint32_t kShort = 128;

  const uint32_t wanted_;
  const bool exact_;
  uint32_t longest_ = 0;
  uint32_t confirmations_ = 0;  // The rounds in which nothing longer has passed.
  uint32_t rounds_ = 0;
};

}  // namespace verbsd::daemon
