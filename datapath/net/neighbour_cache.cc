#include "datapath/net/neighbour_cache.h"

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

NeighbourCache::~NeighbourCache() {
  for (auto& [destination, frames] : queued_) Free(frames);
}

const wire::MacAddress* NeighbourCache::Find(const wire::IpAddress& destination) {
  const auto found = resolved_.find(destination);
  if (found == resolved_.end()) return nullptr;
  found->second.used = true;
  return &found->second.mac;
}

bool NeighbourCache::TryQueue(const wire::IpAddress& destination, rte_mbuf* frame, size_t limit) {
  if (!queued_.contains(destination)) {
    if (queued_.size() == kMaxUnresolved) return false;
    requests_.Post(destination);
  }
  std::vector<rte_mbuf*>& frames = queued_[destination];
  if (queued_count_ >= limit || frames.size() == kMaxQueuedPerDestination) return false;
  ++queued_count_;
  frames.push_back(frame);
  return true;
}

std::vector<rte_mbuf*> NeighbourCache::Update(const wire::IpAddress& destination,
                                              const std::optional<wire::MacAddress>& mac) {
  if (mac) {
    resolved_[destination].mac = *mac;
  } else {
    resolved_.erase(destination);
  }
  auto waiting = queued_.extract(destination);
  if (waiting.empty()) return {};
  queued_count_ -= waiting.mapped().size();
  return std::move(waiting.mapped());
}

bool NeighbourCache::TakeUsed(const wire::IpAddress& destination) {
  const auto found = resolved_.find(destination);
  return found != resolved_.end() && std::exchange(found->second.used, false);
}

}  // namespace verbsd::datapath
