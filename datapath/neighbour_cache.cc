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
  if (parked_count_ == kMaxParked) return false;
  std::vector<rte_mbuf*>& frames = parked_[destination];
  if (frames.size() == kMaxParkedForOne) return false;
  if (frames.empty()) questions_.push_back(destination);
  frames.push_back(frame);
  ++parked_count_;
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
  parked_count_ -= waiting.mapped().size();
  return std::move(waiting.mapped());
}

bool NeighbourCache::TakeUsed(const wire::IpAddress& destination) {
  const auto found = known_.find(destination);
  return found != known_.end() && std::exchange(found->second.used, false);
}

}  // namespace verbsd::datapath
