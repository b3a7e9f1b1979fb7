#include "datapath/stream/orphaned_streams.h"

namespace verbsd::datapath {

// No limit counts these descriptors, so the oldest is closed to make room.
void OrphanedStreams::Adopt(std::unique_ptr<iwarp::Closer> closer) {
  constexpr size_t kMaxOrphans = 128;
  if (!closer->is_waiting()) return;
  if (orphans_.size() == kMaxOrphans) orphans_.pop_front();
  const auto orphan = orphans_.emplace(orphans_.end());
  orphan->closer = std::move(closer);
  orphan->timer.emplace(loop_, orphan->closer->deadline(), [this, orphan] {
    if (orphan->closer->Run(Now()) && orphan->closer->is_waiting()) {
      orphan->timer->ArmBy(orphan->closer->deadline());
    } else {
      orphans_.erase(orphan);
    }
  });
}

}  // namespace verbsd::datapath
