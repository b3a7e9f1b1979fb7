#include "datapath/net/neighbour_cache.h"

#include "datapath/eal/mbuf.h"

namespace verbsd::datapath {

NeighbourCache::~NeighbourCache() {
  for (auto& [destination, frames] : parked_) Free(frames);
}

const wire::MacAddress* NeighbourCache::Find(const wire::IpAddress& destination) {
  const auto found = known_.find(destination);
  if (found == known_.end()) return nullptr;
  found->second.used = true;
  return &found->second.mac;
}

bool NeighbourCache::Park(const wire::IpAddress& destination, rte_mbuf* frame, size_t share) {
  if (!parked_.contains(destination)) {
    if (parked_.size() == kMaxUnanswered) return false;
    requests_.Post(destination);
  }
  std::vector<rte_mbuf*>& frames = parked_[destination];
  if (parked_count_ >= share || frames.size() == kMaxParkedForOne) return false;
  ++parked_count_;
  frames.push_back(frame);
  return true;
}

std::vector<rte_mbuf*> NeighbourCache::Update(const wire::IpAddress& destination,
                                              const std::optional<wire::MacAddress>& mac) {
  if (mac) {
    known_[destination].mac = *mac;
  } else {
    known_.erase(destination);
  }
  auto waiting = parked_.extract(destination);
  if (waiting.empty()) return {};
  parked_count_ -= waiting.mapped().size();
  return std::move(waiting.mapped());
}

bool NeighbourCache::TakeUsed(const wire::IpAddress& destination) {
  const auto found = known_.find(destination);
  return found != known_.end() && std::exchange(found->second.used, false);
}

}  // namespace verbsd::datapath
