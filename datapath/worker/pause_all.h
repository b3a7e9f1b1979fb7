#pragma once

#include <list>

#include "datapath/worker/worker.h"

namespace verbsd::datapath {

// For changing what the workers share.
class PauseAll {
 public:
  explicit PauseAll(const Worker::Team& workers, const Worker* already_paused = nullptr) {
    for (const auto& worker : workers) {
      if (worker.get() != already_paused) pauses_.emplace_back(*worker);
    }
  }

 private:
  std::list<Worker::Pause> pauses_;
};

}  // namespace verbsd::datapath
