#pragma once

#include <list>

#include "datapath/worker.h"

namespace verbsd::daemon {

// For changing what the workers share.
class PauseAll {
 public:
  explicit PauseAll(const datapath::Worker::Team& workers) {
    for (const auto& worker : workers) pauses_.emplace_back(*worker);
  }

 private:
  std::list<datapath::Worker::Pause> pauses_;
};

}  // namespace verbsd::daemon
