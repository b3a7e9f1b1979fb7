#include "datapath/neighbour_cache.h"

#include <rte_mbuf.h>

namespace verbsd::datapath {

NeighbourCache::~NeighbourCache() {
  for (auto& [destination, frames] : parked_) {
    rte_pktmbuf_free_bulk(frames.data(), static_cast<unsigned>(frames.size()));
  }
}

const wire::MacAddress* NeighbourCache::Find(const wire::IpAddress& destination) {
  const auto found = known_.find(destination);
  if (found == known_.end()) return nullptr;
  found->second.used = true;
  return &found->second.mac;
}

bool NeighbourCache::Park(const wire::IpAddress& destination, rte_mbuf* frame) {
  if (!parked_.contains(destination)) {
    if (parked_.size() == kMaxUnanswered) return false;
    questions_.push_back(destination);
  }
  std::vector<rte_mbuf*>& frames = parked_[destination];
  // Hosts that never answer must leave most of the buffers to those that do.
  const bool scarce = rte_mempool_in_use_count(frame->pool) > frame->pool->size / 3;
  if (scarce || frames.size() == kMaxParkedForOne) return false;
  frames.push_back(frame);
  return true;
}

std::vector<rte_mbuf*> NeighbourCache::Answer(const wire::IpAddress& destination,
                                              const std::optional<wire::MacAddress>& mac) {
  if (mac) {
    known_[destination].mac = *mac;
  } else {
    known_.erase(destination);
  }
  auto waiting = parked_.extract(destination);
  if (waiting.empty()) return {};
  return std::move(waiting.mapped());
}

bool NeighbourCache::TakeUsed(const wire::IpAddress& destination) {
  const auto found = known_.find(destination);
  return found != known_.end() && std::exchange(found->second.used, false);
}

}  // namespace verbsd::datapath
